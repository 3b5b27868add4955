//! cuBLASLt's descriptors. Each is a box that the program holds.

use std::ffi::c_char;
use std::sync::Mutex;

use super::gemm::{Epilogue, Gemm, Layout};
use super::{Out, Status, call};
use crate::Outcome;
use crate::card::DRIVER;
use crate::device::{Device, Handle};
use crate::number::{Float, from_bytes};

const COMPUTE_32F: u32 = 68;
/// A product this deep asks for a workspace, as one with a split sum does.
const DEEP: usize = 64;
const WORKSPACE: usize = 1024;
/// No kernel needs more of a bias.
const BIAS_ALIGNMENT: u64 = 16;

#[derive(Default)]
struct Operation {
    transposed: [bool; 2],
    epilogue: Epilogue,
    bias: u64,
}

struct Preference {
    workspace: usize,
    alignments: [u64; 4],
}

/// What the heuristic took for granted when it chose.
#[derive(Clone, Copy)]
struct Algorithm {
    gemm: Gemm,
    /// Of A, B, C, D and the bias.
    alignments: [u64; 5],
    workspace: usize,
}

static ALGORITHMS: Mutex<Vec<Algorithm>> = Mutex::new(Vec::new());

#[repr(C)]
struct HeuristicResult {
    /// Opaque to the program. The first is a place in [`ALGORITHMS`].
    algorithm: [usize; 8],
    workspace: usize,
    state: Status,
    waves: f32,
    reserved: [i32; 4],
}

fn kind(code: u32) -> Outcome<Float> {
    match code {
        0 => Ok(Float::F32),
        2 => Ok(Float::F16),
        14 => Ok(Float::Bf16),
        _ => Err(format!("data type {code} is not simulated")),
    }
}

/// # Safety
/// `value` must have `size` bytes.
unsafe fn number(value: *const u8, size: usize) -> usize {
    // SAFETY: the caller vouches for them.
    from_bytes(unsafe { std::slice::from_raw_parts(value, size) }) as usize
}

fn unknown(attribute: u32, size: usize, value: usize) -> Outcome {
    Err(format!("attribute {attribute} takes no {value} of {size} bytes, or is not simulated"))
}

fn describe(operation: &Operation, layouts: [&Layout; 4]) -> Gemm {
    let Operation { transposed, epilogue, .. } = *operation;
    Gemm { layouts: layouts.map(|layout| *layout), transposed, epilogue }
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetCudartVersion() -> usize {
    *DRIVER as usize
}

/// No call here returns another status.
#[unsafe(no_mangle)]
extern "C" fn cublasLtGetStatusName(_: Status) -> *const c_char {
    c"CUBLAS_STATUS_SUCCESS".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtCreate(handle: Out<Handle>) -> Status {
    call("cublasLtCreate", || Ok(handle.write(Device::current()?.handle(0))))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(made: Out<Box<Operation>>, sums: u32, scale: u32) -> Status {
    call("cublasLtMatmulDescCreate", || {
        require!(sums == COMPUTE_32F && kind(scale)? == Float::F32, "only FP32 sums are simulated");
        Ok(made.write(Box::default()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulDescSetAttribute(
    operation: &mut Operation,
    attribute: u32,
    value: *const u8,
    size: usize,
) -> Status {
    call("cublasLtMatmulDescSetAttribute", || {
        // SAFETY: the caller has said how long the value is.
        match (attribute, size, unsafe { number(value, size) }) {
            (3 | 4, 4, flag @ (0 | 1)) => operation.transposed[attribute as usize - 3] = flag == 1,
            (7, 4, 1) => operation.epilogue = Epilogue::None,
            (7, 4, 4) => operation.epilogue = Epilogue::Bias,
            (7, 4, 512) => operation.epilogue = Epilogue::BiasGradient,
            (8, 8, address) => operation.bias = address as u64,
            (.., value) => unknown(attribute, size, value)?,
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    made: Out<Box<Layout>>,
    code: u32,
    rows: usize,
    columns: usize,
    leading: i64,
) -> Status {
    call("cublasLtMatrixLayoutCreate", || {
        let leading = leading.try_into().map_err(|_| "the leading dimension is negative")?;
        let layout = Layout { kind: kind(code)?, rows, columns, leading, batches: 1, stride: 0 };
        Ok(made.write(Box::new(layout)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatrixLayoutSetAttribute(
    layout: &mut Layout,
    attribute: u32,
    value: *const u8,
    size: usize,
) -> Status {
    call("cublasLtMatrixLayoutSetAttribute", || {
        // SAFETY: the caller has said how long the value is.
        match (attribute, size, unsafe { number(value, size) }) {
            (5, 4, batches) => layout.batches = batches,
            (6, 8, stride) => layout.stride = stride,
            (.., value) => unknown(attribute, size, value)?,
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceCreate(made: Out<Box<Preference>>) -> Status {
    made.write(Box::new(Preference { workspace: 0, alignments: [256; 4] }));
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulPreferenceSetAttribute(
    preference: &mut Preference,
    attribute: u32,
    value: *const u8,
    size: usize,
) -> Status {
    call("cublasLtMatmulPreferenceSetAttribute", || {
        // SAFETY: the caller has said how long the value is.
        match (attribute, size, unsafe { number(value, size) }) {
            (1, 8, bytes) => preference.workspace = bytes,
            // How the parts of a split sum may be added. No sum is split here.
            (3, 4, 0..=7) => {}
            (5..=8, 4, bytes @ 1..) => preference.alignments[attribute as usize - 5] = bytes as u64,
            (.., value) => unknown(attribute, size, value)?,
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescDestroy(_: Box<Operation>) -> Status {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutDestroy(_: Box<Layout>) -> Status {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceDestroy(_: Box<Preference>) -> Status {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    handle: Handle,
    operation: &Operation,
    a: &Layout,
    b: &Layout,
    c: &Layout,
    d: &Layout,
    preference: &Preference,
    wanted: i32,
    result: Out<HeuristicResult>,
    found: Out<i32>,
) -> Status {
    call("cublasLtMatmulAlgoGetHeuristic", || {
        require!(wanted > 0, "it asks for no algorithm");
        let gemm = describe(operation, [a, b, c, d]);
        let capability = handle.owner()?.card.capability;
        gemm.check(capability)?;
        // The manual promises no kernel for this, so here the oldest card stands for one that has none.
        if gemm.epilogue == Epilogue::BiasGradient && capability < 80 {
            return Ok(found.write(0));
        }
        let workspace = if gemm.depth() >= DEEP { WORKSPACE.min(preference.workspace) } else { 0 };
        // The header: this call takes the bias's alignment from the pointer that is set.
        let bias = 1 << (operation.bias | BIAS_ALIGNMENT).trailing_zeros();
        let [a, b, c, d] = preference.alignments;
        let mut algorithms = ALGORITHMS.lock().unwrap();
        let algorithm = [algorithms.len(); 8];
        algorithms.push(Algorithm { gemm, alignments: [a, b, c, d, bias], workspace });
        result.write(HeuristicResult {
            algorithm,
            workspace,
            state: 0,
            waves: 1.,
            reserved: [0; 4],
        });
        Ok(found.write(1))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmul(
    handle: Handle,
    operation: &Operation,
    alpha: &f32,
    a: u64,
    a_layout: &Layout,
    b: u64,
    b_layout: &Layout,
    beta: &f32,
    c: u64,
    c_layout: &Layout,
    d: u64,
    d_layout: &Layout,
    algorithm: &[usize; 8],
    workspace: u64,
    workspace_size: usize,
    stream: Handle,
) -> Status {
    call("cublasLtMatmul", || {
        let gemm = describe(operation, [a_layout, b_layout, c_layout, d_layout]);
        let chosen = ALGORITHMS.lock().unwrap()[algorithm[0]];
        require!(chosen.gemm == gemm, "the algorithm was chosen for another product");
        for (address, bytes) in [a, b, c, d, operation.bias].into_iter().zip(chosen.alignments) {
            require!(
                address % bytes == 0,
                "{address:#x} is misaligned: the choice assumed {bytes}"
            );
        }
        require!(workspace_size >= chosen.workspace, "the workspace is too small");
        require!(workspace.is_multiple_of(256), "the workspace is misaligned");
        let mut device = Device::current()?;
        device.index_of(handle)?;
        device.counts.products += 1;
        let (vector, factors) = (operation.bias, [*alpha, *beta]);
        device.queue(stream, "cublasLtMatmul", move |Device { memory, .. }| {
            if workspace_size > 0 {
                memory.spoil(workspace, workspace_size)?;
            }
            gemm.run(memory, [a, b, c, d], vector, factors)
        })
    })
}
