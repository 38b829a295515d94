//! Tells the flight recorder which call site a post, a poll or an arming came from.
//!
//! Rust cannot ask for a function's return address. So while the recorder is on, the verb tables point at a
//! trampoline that passes the return address and the caller's frame and stack pointers as the fourth to sixth
//! arguments.

/// Evaluates to the table entry for `$verb`, which takes three arguments at most. Each `_` pads the list for
/// an argument that it does not take.
macro_rules! with_caller {
    ($verb:path, [$($arg:ident: $type:ty),* $(; $($unused:tt)*)?] -> $c:ty) => {{
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        let recorded = {
            use urxe_runtime::os::stack::Return;

            /// # Safety
            /// Only `entry` may lead here.
            unsafe extern "C-unwind" fn with_registers(
                $($arg: $type,)* $($($unused: usize,)*)? address: usize, frame: *const usize, stack: usize,
            ) -> $c {
                // SAFETY: these are the registers of the call that has come to `entry`.
                unsafe { Return { address, frame, stack }.enter() };
                let result = $verb($($arg),*);
                Return::leave();
                result
            }

            // SAFETY: it changes only registers that a call may, and leaves the stack as a caller of `with_registers` would.
            #[unsafe(naked)]
            extern "C-unwind" fn entry() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!("mov rcx, [rsp]", "mov r8, rbp", "lea r9, [rsp + 8]", "jmp {}", sym with_registers);
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!("mov x3, x30", "mov x4, x29", "mov x5, sp", "b {}", sym with_registers);
            }

            urxe_runtime::observe::recorder::is_on().then_some(entry as $crate::sys::Op)
        };
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let recorded = None;
        recorded.unwrap_or($verb as $crate::sys::Op)
    }};
}
