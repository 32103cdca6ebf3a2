//! Writes `src/generated` from the protos. With `--check`, it only says whether that is up to date.

use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{collections::BTreeMap, env, fs, io};

use prost::Message;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<ExitCode> {
    let check = match env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [] => false,
        [flag] if flag == "--check" => true,
        _ => return Err("usage: stubgen [--check]".into()),
    };
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let (protos, committed) = (root.join("../../protos"), root.join("src/generated"));
    if !check {
        generate(&protos, &committed)?;
        return Ok(ExitCode::SUCCESS);
    }
    let fresh = env::current_exe()?.with_file_name("fresh-stubs");
    generate(&protos, &fresh)?;
    if contents(&fresh)? != contents(&committed)? {
        eprintln!("The Rust stubs are stale: run `make stubs`.");
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

fn generate(protos: &Path, out: &Path) -> Result<()> {
    let mut files = list(&protos.join("tailrace/v1"))?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "proto"));
    files.sort();
    let package = protox::compile(files, [protos])?;
    // The descriptors for gRPC reflection are compiled separately, so that the router lists only what it serves.
    let inference = protox::compile(["tailrace/v1/inference.proto"], [protos])?;

    fs::create_dir_all(out)?;
    list(out)?.iter().try_for_each(fs::remove_file)?;
    fs::write(out.join("inference.binpb"), inference.encode_to_vec())?;
    // With `BTreeMap` fields a message always encodes to the same bytes. A signed call needs that, because it is
    // encoded once for the signature and again to be sent.
    tonic_prost_build::configure().build_transport(false).btree_map(".").out_dir(out).compile_fds(package)?;
    Ok(())
}

fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn contents(folder: &Path) -> io::Result<BTreeMap<Option<OsString>, Vec<u8>>> {
    list(folder)?.iter().map(|path| Ok((path.file_name().map(Into::into), fs::read(path)?))).collect()
}
