//! Macros that export a function in front of the C library's function of the same name.
//!
//! A symbol without a version captures the calls to every version of that name, and makes the name exist on a glibc
//! that lacks it. So it suits only a function that has one implementation, in every glibc from 2.28 on. Other
//! functions are exported under glibc's own version names, and the loader then binds each caller as it would have.

/// Exports one body under each of the listed symbols. In the body, `next` is the function that the caller would
/// have reached without this library.
///
/// | Symbol | For a function that |
/// |---|---|
/// | `name` | has one implementation |
/// | `(name changed in "2.27")` | has an old and a new one |
/// | `(name changed on x86 in "2.3")` | changed before glibc had an Arm port |
/// | `(name added in "2.34")` | some supported glibc lacks. `dlsym.rs` must list it too |
///
/// The functions may unwind, since glibc cancels a thread that way.
macro_rules! interpose {
    ($($($symbol:tt)|+: fn $arguments:tt -> $result:ty = |$next:ident| $body:expr;)*) => {$($(
        interpose!(@versions $symbol, [$arguments, $result, $next, $body]);
    )+)*};

    (@versions $name:ident, $function:tt) => {
        const _: () = {
            interpose!(@define [unsafe(export_name = stringify!($name))] $name, new(), $function);
        };
    };
    (@versions ($name:ident changed in $version:literal), $function:tt) => {
        interpose!(@versioned $name, "@", env!("FIRST_GLIBC"), $function);
        interpose!(@versioned $name, "@@", $version, $function);
    };
    (@versions ($name:ident changed on x86 in $version:literal), $function:tt) => {
        #[cfg(target_arch = "x86_64")]
        interpose!(@versions ($name changed in $version), $function);
        #[cfg(target_arch = "aarch64")]
        interpose!(@versions $name, $function);
    };
    // A single `@` hides the symbol from all but the callers that name its version. So a weak reference stays null on
    // an older glibc, and the callers of another library's function of that name, such as libbsd's, still reach it.
    (@versions ($name:ident added in $version:literal), $function:tt) => {
        interpose!(@versioned $name, "@", $version, $function);
    };

    // rustc cannot export a name that contains `@`, so the symbol is a jump to the function.
    (@versioned $name:ident, $at:literal, $version:expr, $function:tt) => {
        const _: () = {
            mod versioned {
                #[allow(unused_imports)]
                use super::*;

                interpose!(@define [inline(never)] $name, with_version(concat!("GLIBC_", $version, "\0")), $function);
                interpose!(@jump concat!("\"", stringify!($name), $at, "GLIBC_", $version, "\""));
            }
        };
    };
    (@jump $symbol:expr) => {
        std::arch::global_asm!(
            concat!(".globl ", $symbol),
            concat!(".type ", $symbol, ", %function"),
            ".p2align 2",
            concat!($symbol, ": ", jump_instruction!(), " {}"),
            concat!(".size ", $symbol, ", . - ", $symbol),
            sym interposed,
        );
    };

    (
        @define [$attribute:meta] $name:ident, $constructor:ident($($version:expr)?),
        [($($argument:ident: $type:ty),*), $result:ty, $next:ident, $body:expr]
    ) => {
        #[$attribute]
        unsafe extern "C-unwind" fn interposed($($argument: $type),*) -> $result {
            use $crate::loader::Next;
            static NEXT: Next = Next::$constructor(concat!(stringify!($name), "\0") $(, $version)?);
            // SAFETY: the next function has this type, and the arguments are the program's for that function.
            unsafe {
                match NEXT.get::<unsafe extern "C-unwind" fn($($type),*) -> $result>() {
                    Some($next) => $body,
                    None => $crate::missing(),
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! jump_instruction {
    () => {
        "jmp"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump_instruction {
    () => {
        "b"
    };
}

/// Exports `$name` as a jump to the address that `$choose` returns, for a function that Rust cannot forward: one that
/// is variadic, or that looks at its own return address.
///
/// `$choose` is an `unsafe extern "C" fn(arguments: *const usize, return_address: usize) -> *const c_void`. The
/// argument registers are saved just below the arguments on the stack, so `arguments` is an array of them all.
macro_rules! trampoline {
    ($name:ident, $choose:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                "pop r11",
                "push r9; push r8; push rcx; push rdx; push rsi; push rdi",
                "mov rdi, rsp; mov rsi, r11",
                // A variadic function finds the number of vector arguments in rax.
                "push r11; push rax",
                "call {}; mov r10, rax",
                "pop rax; pop r11",
                "pop rdi; pop rsi; pop rdx; pop rcx; pop r8; pop r9",
                "push r11",
                "jmp r10",
                sym $choose,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x6, x7, [sp, -16]!; stp x4, x5, [sp, -16]!; stp x2, x3, [sp, -16]!; stp x0, x1, [sp, -16]!",
                "mov x0, sp; mov x1, x30",
                "str x30, [sp, -16]!",
                "bl {}; mov x16, x0",
                "ldr x30, [sp], 16",
                "ldp x0, x1, [sp], 16; ldp x2, x3, [sp], 16; ldp x4, x5, [sp], 16; ldp x6, x7, [sp], 16",
                "br x16",
                sym $choose,
            );
        }
    };
}
