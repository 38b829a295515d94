//! The few classic BPF instructions that this crate's programs use.

use libc::sock_filter as Instruction;
use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_JMP, BPF_K, BPF_LD, BPF_RET};

/// Every network namespace gives its loopback interface this index.
const LOOPBACK_IFINDEX: u32 = 1;

#[derive(Clone, Debug, Default)]
pub(crate) struct Program(Vec<Instruction>);

impl Program {
    pub fn instructions(&self) -> &[Instruction] {
        &self.0
    }

    fn jump(mut self, code: u32, k: u32, jt: u8, jf: u8) -> Program {
        self.0.push(Instruction { code: code as u16, jt, jf, k });
        self
    }

    fn push(self, code: u32, k: u32) -> Program {
        self.jump(code, k, 0, 0)
    }

    /// Loads the big-endian word at `offset`. A packet too short for it ends the program with 0.
    pub fn load(self, offset: usize) -> Program {
        self.push(BPF_LD | libc::BPF_W | BPF_ABS, offset as u32)
    }

    fn load_ancillary(self, what: i32) -> Program {
        self.push(BPF_LD | libc::BPF_W | BPF_ABS, (libc::SKF_AD_OFF + what) as u32)
    }

    pub fn load_random_below(self, bound: u32) -> Program {
        self.load_ancillary(libc::SKF_AD_RANDOM).push(BPF_ALU | libc::BPF_MOD | BPF_K, bound)
    }

    pub fn and(self, mask: u32) -> Program {
        self.push(BPF_ALU | libc::BPF_AND | BPF_K, mask)
    }

    pub fn skip(self, instructions: u32) -> Program {
        self.push(BPF_JMP | libc::BPF_JA, instructions)
    }

    pub fn ret(self, value: u32) -> Program {
        self.push(BPF_RET | BPF_K, value)
    }

    pub fn ret_loaded(self) -> Program {
        self.push(BPF_RET | BPF_A, 0)
    }

    /// Returns from the program with the value of the first case whose key equals the accumulator. With no match the
    /// program goes on.
    pub fn look_up(self, cases: impl IntoIterator<Item = (u32, u32)>) -> Program {
        cases.into_iter().fold(self, |program, (key, value)| {
            program.jump(BPF_JMP | libc::BPF_JEQ | BPF_K, key, 0, 1).ret(value)
        })
    }

    /// Runs `body` if the accumulator equals one of `keys`.
    pub fn when(mut self, keys: &[u32], body: Program) -> Program {
        for (i, &key) in keys.iter().enumerate() {
            self = self.jump(BPF_JMP | libc::BPF_JEQ | BPF_K, key, (keys.len() - i) as u8, 0);
        }
        self.skip(body.0.len() as u32).then(body)
    }

    /// Runs `body` if the packet has arrived on loopback, and so comes from this host.
    pub fn when_local(self, body: Program) -> Program {
        self.load_ancillary(libc::SKF_AD_IFINDEX).when(&[LOOPBACK_IFINDEX], body)
    }

    pub fn then(mut self, next: Program) -> Program {
        self.0.extend(next.0);
        self
    }
}
