//! Declares C types and constants so that a test can check them against the system's headers.

/// Declares `#[repr(C)]` types, and under test lists them as `LAYOUTS`.
///
/// `as "..."` gives the C spelling of a type or member where it is not the Rust one; an empty one
/// marks a member that C does not name. A member marked `newer` is absent from old headers.
macro_rules! c_types {
    ($(
        $(#[$meta:meta])*
        $kind:ident $name:ident $(as $c_type:literal)? {
            $($field:ident: $type:ty $(as $c_field:literal)? $(where $newer:ident)?),* $(,)?
        }
    )*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(non_camel_case_types)]
            pub $kind $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: C types hold only integers and raw pointers.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub const LAYOUTS: &[$crate::sys::layout::Layout] = &[$($crate::sys::layout::Layout {
            names: &[concat!(stringify!($kind), " ", stringify!($name)) $(, $c_type)?],
            size: size_of::<$name>(),
            members: &[$($crate::sys::layout::Member {
                names: &[stringify!($field) $(, $c_field)?],
                offset: std::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
                newer: !concat!($(stringify!($newer))?).is_empty(),
            }),*],
        }),*];
    };
}

/// Declares constants, and under test lists them as `CONSTANTS`.
macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr $(; $newer:ident)?),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub const CONSTANTS: &[$crate::sys::layout::Constant] = &[$($($crate::sys::layout::Constant {
            name: stringify!($name),
            value: $name as i128,
            newer: !concat!($(stringify!($newer))?).is_empty(),
        }),*),*];
    };
}

#[cfg(test)]
pub use check::*;

#[cfg(test)]
mod check {
    use std::io::Write;
    use std::process::{Command, Stdio};

    #[derive(Clone)]
    pub struct Layout {
        /// The type's Rust name, then its C spelling if that differs.
        pub names: &'static [&'static str],
        pub size: usize,
        pub members: &'static [Member],
    }

    pub struct Member {
        pub names: &'static [&'static str],
        pub offset: usize,
        pub size: usize,
        pub newer: bool,
    }

    pub struct Constant {
        pub name: &'static str,
        pub value: i128,
        pub newer: bool,
    }

    /// Has the C compiler check every size, offset and value. `CFLAGS` can point it at other headers.
    pub fn assert_matches_headers(prelude: &str, layouts: &[Layout], constants: &[Constant]) {
        let headers = cc("-E", prelude);
        let absent = |name: &str, newer: bool| name.is_empty() || newer && !headers.contains(name);
        let mut facts = Vec::new();
        for layout in layouts {
            let c_type = layout.names[layout.names.len() - 1];
            if absent(c_type, layout.members.iter().all(|member| member.newer)) {
                continue;
            }
            let mut whole = true;
            for member in layout.members {
                let name = member.names[member.names.len() - 1];
                if absent(name, member.newer) {
                    whole &= !member.newer;
                    continue;
                }
                facts.push(format!("offsetof({c_type}, {name}) == {}", member.offset));
                facts.push(format!("sizeof((({c_type} *)0)->{name}) == {}", member.size));
            }
            facts.push(format!("sizeof({c_type}) {} {}", if whole { "==" } else { "<=" }, layout.size));
        }
        let present = constants.iter().filter(|constant| !absent(constant.name, constant.newer));
        facts.extend(present.map(|constant| format!("{} == {}", constant.name, constant.value)));

        let assertions = facts.iter().map(|fact| format!("_Static_assert({fact}, \"{fact}\");\n"));
        cc("-fsyntax-only", &format!("{prelude}\n{}", assertions.collect::<String>()));
    }

    fn cc(mode: &str, source: &str) -> String {
        let mut cc = Command::new("cc")
            .args(std::env::var("CFLAGS").unwrap_or_default().split_whitespace())
            .args([mode, "-xc", "-"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("cc is installed");
        cc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = cc.wait_with_output().unwrap();
        assert!(output.status.success(), "the headers disagree; see the compiler's errors");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}
