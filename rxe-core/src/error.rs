//! Why a verb was refused.

use std::borrow::Cow;
use std::io::ErrorKind;

/// A refused verb: the reason in one line, and the `errno` that libibverbs returns for it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Error {
    errno: i32,
    /// Overrides the kind where `errno`, which must match libibverbs, would mislead.
    kind: Option<ErrorKind>,
    reason: Cow<'static, str>,
}

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Creates an error and logs its reason, since a C caller sees only the number.
    #[cold]
    #[doc(hidden)]
    pub fn new(errno: i32, reason: impl Into<Cow<'static, str>>) -> Self {
        let reason = reason.into();
        tracing::info!("refused: {reason}");
        Self { errno, kind: None, reason }
    }

    #[doc(hidden)]
    #[must_use]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// Creates the error for a full queue. The post may succeed once a completion has been polled.
    #[doc(hidden)]
    pub fn queue_full(reason: impl Into<Cow<'static, str>>) -> Self {
        let reason = reason.into();
        // Log at a lower level, since many programs post until they are refused.
        tracing::debug!("refused: {reason}");
        Self { errno: libc::ENOMEM, kind: Some(ErrorKind::WouldBlock), reason }
    }

    /// The error number, such as `EINVAL`, or `ENOMEM` for a full queue.
    pub fn errno(&self) -> i32 {
        self.errno
    }

    /// The error's kind as an [`std::io::Error`], such as `InvalidInput`, or `WouldBlock` for a full queue.
    pub fn kind(&self) -> ErrorKind {
        self.kind.unwrap_or_else(|| match self.errno {
            libc::ENODEV => ErrorKind::NotFound,
            libc::EFAULT | libc::EISCONN => ErrorKind::InvalidInput,
            libc::EBADF | libc::EIO => ErrorKind::Other,
            errno => std::io::Error::from_raw_os_error(errno).kind(),
        })
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

/// Returns an [`Error`] with the given `errno` and formatted reason unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $errno:ident, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::Error::new(libc::$errno, format!($($reason)+)));
        }
    };
}
