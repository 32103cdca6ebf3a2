//! Keys and key files. Each scope has a secret of its own, so a key narrows without the root.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt};

use ring::hkdf;

use crate::{Error, Scope, Scopes};

const FORMAT: &str = "tailrace-key-v1";
const MOST_FILE_BYTES: u64 = 4096;

/// The secrets of some scopes. All keys of one root have the same id.
#[derive(Clone)]
pub struct Key {
    id: String,
    scopes: Scopes,
    /// One for each of `scopes`, in their order.
    secrets: Vec<[u8; 32]>,
}

impl Key {
    /// Reads `path`, else `$TAILRACE_KEY_FILE`, else `tailrace/key` in the user's config folder.
    ///
    /// It never creates a key: no worker would know it.
    pub fn load(path: Option<&Path>) -> Result<Self, Error> {
        let path = match path.map(Path::to_owned).or_else(|| variable("TAILRACE_KEY_FILE")) {
            Some(path) => path,
            None => variable("XDG_CONFIG_HOME").unwrap_or_else(|| "~/.config".into()).join("tailrace/key"),
        };
        let path = match (path.strip_prefix("~"), env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path,
        };
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(MOST_FILE_BYTES).read_to_end(&mut bytes))
            .map_err(|error| Error::Key(format!("cannot read key file {}: {error}", path.display())))?;
        decode(&bytes).parse().map_err(|error| Error::Key(format!("key file {}: {error}", path.display())))
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn scopes(&self) -> Scopes {
        self.scopes
    }

    /// The key for exactly these scopes, all of which this one must have.
    pub fn narrow(&self, scopes: Scopes) -> Result<Self, Error> {
        if let Some(missing) = scopes.iter().find(|&scope| !self.scopes.contains(scope)) {
            return Err(Error::Key(format!("the key lacks the {} scope; it has {}", missing.name(), self.scopes)));
        }
        let kept = self.scopes.iter().zip(&self.secrets).filter(|&(scope, _)| scopes.contains(scope));
        Ok(Self { id: self.id.clone(), scopes, secrets: kept.map(|(_, secret)| *secret).collect() })
    }

    /// The line of a key file for these scopes. It is a secret, though never the root.
    pub fn to_line(&self) -> String {
        format!("{FORMAT}:{}:{}:{}", self.id, self.scopes, hex::encode(self.secrets.as_flattened()))
    }

    /// The HMAC key for credentials that claim exactly this key's scopes.
    pub(crate) fn signing_key(&self) -> [u8; 32] {
        derive(self.secrets.as_flattened(), &format!("tailrace/v1/sign/{}", self.scopes))
    }

    fn from_root(root: &[u8]) -> Self {
        Self {
            // A shorter HKDF output is the start of a longer one.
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
        let (Some(8), Some(secret)) = (from_hex(id).map(|id| id.len()), from_hex(secret)) else {
            return Err(malformed());
        };
        if names == "root" {
            return Some(Self::from_root(&secret)).filter(|key| key.id == id).ok_or_else(|| damaged("id"));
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

/// Lowercase only, so that a value has one spelling.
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

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(Into::into)
}

/// PowerShell's `>` writes UTF-16.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
}
