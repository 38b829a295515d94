//! The C ABI of libibverbs and librdmacm on urxe, as a library to preload. It only translates.

#![allow(unsafe_code)]
#![allow(dead_code, unused_macros, unused_imports)]

#[macro_use]
mod boundary;
#[macro_use]
mod sys;
