use std::fmt;

/// An error found by this library. A failed gRPC call gives a `tonic::Status` instead. No message quotes a secret.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A key is unreadable, damaged, or lacks a scope.
    Key(String),
    /// An address or its TLS settings cannot be used.
    Channel(String),
    /// A KV event does not follow from those before it.
    Event(String),
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Key(message) | Self::Channel(message) | Self::Event(message)) = self;
        formatter.write_str(message)
    }
}

impl std::error::Error for Error {}
