//! Why a verb was refused.

use std::borrow::Cow;

/// A refused verb: the reason in one line, and the `errno` that libibverbs gives for it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Error {
    errno: i32,
    reason: Cow<'static, str>,
}

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Logs the reason too, since a C caller sees only the number.
    #[cold]
    #[doc(hidden)]
    pub fn new(errno: i32, reason: impl Into<Cow<'static, str>>) -> Self {
        let reason = reason.into();
        tracing::info!("refused: {reason}");
        Self { errno, reason }
    }

    /// The error number, such as `EINVAL`, or `ENOMEM` for a full queue.
    pub fn errno(&self) -> i32 {
        self.errno
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno).kind(), error)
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
