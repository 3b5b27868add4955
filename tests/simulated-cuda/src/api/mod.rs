//! The functions that the three libraries export. Pointers come as references where C's contract is
//! that they point to one value.

mod cublas;
mod gemm;
mod graphs;
mod machine;
mod memory;
mod modules;
mod nccl;
mod streams;

use std::mem::MaybeUninit;

use crate::Outcome;

/// The exit status after a fault.
const FAULT: i32 = 70;

type Status = i32;
type Out<'a, T> = &'a mut MaybeUninit<T>;

/// Success, which is 0 in each library, or else the end of the process.
fn call<T>(name: &str, work: impl FnOnce() -> Outcome<T>) -> Status {
    if let Err(fault) = work() {
        eprintln!("fault on the simulated device, in {name}: {fault}");
        // SAFETY: this only ends the process. `exit` would run handlers that wait for our locks.
        unsafe { libc::_exit(FAULT) }
    }
    0
}
