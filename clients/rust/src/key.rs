//! Keys and key files. Each scope has a secret of its own, so a key can be narrowed without the root secret.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt};

use ring::hkdf;

use crate::{Error, Scope, Scopes};

const FORMAT: &str = "tailrace-key-v1";
/// Far more than any key needs. A wrong path may name an endless file, such as `/dev/zero`.
const MAX_FILE_BYTES: u64 = 4096;

/// A key: one secret for each of its scopes.
#[derive(Clone)]
pub struct Key {
    id: String,
    scopes: Scopes,
    /// One secret for each of `scopes`, in the order of `Scopes::iter`.
    secrets: Vec<[u8; 32]>,
}

impl Key {
    /// Reads the key file at `path`. With `None` it reads `$TAILRACE_KEY_FILE`, or else `tailrace/key` under
    /// `$XDG_CONFIG_HOME` or `~/.config`.
    ///
    /// It never creates a key: no worker would know it.
    pub fn load(path: Option<&Path>) -> Result<Self, Error> {
        let path = match path.map(Path::to_owned).or_else(|| path_from_env("TAILRACE_KEY_FILE")) {
            Some(path) => path,
            None => path_from_env("XDG_CONFIG_HOME").unwrap_or_else(|| "~/.config".into()).join("tailrace/key"),
        };
        let path = match (path.strip_prefix("~"), env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path,
        };
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
            .map_err(|error| Error::Key(format!("cannot read key file {}: {error}", path.display())))?;
        decode_text(&bytes).parse().map_err(|error| Error::Key(format!("key file {}: {error}", path.display())))
    }

    /// The key's id, which is not secret. All keys derived from one root key have the same id.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn scopes(&self) -> Scopes {
        self.scopes
    }

    /// Returns a key with exactly these scopes. It fails if this key lacks one of them.
    pub fn narrow(&self, scopes: Scopes) -> Result<Self, Error> {
        if let Some(missing) = scopes.iter().find(|&scope| !self.scopes.contains(scope)) {
            return Err(Error::Key(format!("the key lacks the {} scope; it has {}", missing.name(), self.scopes)));
        }
        let kept = self.scopes.iter().zip(&self.secrets).filter(|&(scope, _)| scopes.contains(scope));
        Ok(Self { id: self.id.clone(), scopes, secrets: kept.map(|(_, secret)| *secret).collect() })
    }

    /// The key in the one-line format of a key file. The line is secret. It holds the scopes' secrets, and never the
    /// root secret.
    pub fn to_line(&self) -> String {
        format!("{FORMAT}:{}:{}:{}", self.id, self.scopes, hex::encode(self.secrets.as_flattened()))
    }

    /// The HMAC key for credentials that claim exactly this key's scopes.
    pub(crate) fn signing_key(&self) -> [u8; 32] {
        derive(self.secrets.as_flattened(), &format!("tailrace/v1/sign/{}", self.scopes))
    }

    fn from_root(root: &[u8]) -> Self {
        Self {
            // The id is 8 bytes of HKDF output, which are the first 8 of any longer output.
            id: hex::encode(&derive(root, "tailrace/v1/key-id")[..8]),
            scopes: Scope::Admin | Scope::Events | Scope::Generate | Scope::Stats,
            secrets: Scope::ALL.map(|scope| derive(root, &format!("tailrace/v1/scope/{}", scope.name()))).into(),
        }
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self, Error> {
        let fields: Vec<_> = line.trim_start_matches('\u{feff}').trim().split(':').collect();
        let version = fields[0].strip_prefix("tailrace-key-v").and_then(|digits| digits.parse::<u16>().ok());
        if let Some(version @ 2..) = version {
            return Err(Error::Key(format!("key format version {version} needs a newer Tailrace")));
        }
        let malformed = || Error::Key(format!("expected one line of the form {FORMAT}:ID:SCOPES:SECRET"));
        let damaged = |part| Error::Key(format!("the key is damaged: its secret does not match its {part}"));
        let [FORMAT, id, names, secret] = fields[..] else { return Err(malformed()) };
        if from_hex(id).is_none_or(|bytes| bytes.len() != 8) {
            return Err(malformed());
        }
        let secret = from_hex(secret).ok_or_else(malformed)?;
        if names == "root" {
            let key = Self::from_root(&secret);
            return if key.id == id { Ok(key) } else { Err(damaged("id")) };
        }
        let scopes: Scopes = names.parse()?;
        if scopes.to_string() != names || secret.len() != 32 * scopes.iter().count() {
            return Err(damaged("scopes"));
        }
        Ok(Self { id: id.into(), scopes, secrets: secret.as_chunks().0.to_vec() })
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Key({}, {})", self.id, self.scopes)
    }
}

/// Decodes hex. Uppercase is refused, so that a value has only one spelling.
pub(crate) fn from_hex(text: &str) -> Option<Vec<u8>> {
    hex::decode(text).ok().filter(|_| !text.bytes().any(|byte| byte.is_ascii_uppercase()))
}

fn derive(secret: &[u8], info: &str) -> [u8; 32] {
    let mut output = [0; 32];
    hkdf::Salt::new(hkdf::HKDF_SHA256, &[])
        .extract(secret)
        .expand(&[info.as_bytes()], hkdf::HKDF_SHA256)
        .and_then(|material| material.fill(&mut output))
        .expect("the output is one digest long");
    output
}

/// The path in an environment variable, or `None` if that is unset or empty.
fn path_from_env(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(Into::into)
}

/// Decodes UTF-8, or UTF-16 after a byte-order mark, which is what PowerShell's `>` writes.
fn decode_text(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
}
