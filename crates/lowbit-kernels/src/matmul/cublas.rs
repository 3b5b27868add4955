//! Products through cuBLASLt, which has tensor-core kernels for every NVIDIA card and needs no
//! tuning. CubeCL's own do not use Hopper's `wgmma`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::error::Error;
use std::sync::OnceLock;

use burn::tensor::DType;
use cubecl::server::ServerError;
use cudarc::cublaslt::sys::{
    cublasLtMatmulDescAttributes_t as Setting, cublasLtMatmulPreferenceAttributes_t as Wish,
    cublasLtMatrixLayoutAttribute_t as Property, cudaDataType_t,
};
use cudarc::cublaslt::{result as lt, sys};

use super::strided::{Matrices, Product};
use crate::cube::{CubeTensor, dense, len};
use crate::cuda::{Turn, enqueue, is_cuda};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// What NVIDIA recommends for Hopper. Only the few products that use it allocate it.
const MOST_WORKSPACE: usize = 32 << 20;
/// Generation meets a new shape at every token.
const MOST_PLANS: usize = 4096;

/// Why cuBLAS cannot be used on this machine, if it cannot. The CUDA driver must be present.
pub fn obstacle() -> Option<&'static str> {
    static FOUND: OnceLock<Option<&str>> = OnceLock::new();
    // SAFETY: NVIDIA's libraries ask nothing of who loads them, and `cuDriverGetVersion` writes
    // one integer.
    *FOUND.get_or_init(|| unsafe {
        if !sys::is_culib_present() {
            return Some("libcublasLt, of the CUDA toolkit, is not on the library path");
        }
        let mut driver = 0;
        cudarc::driver::sys::cuDriverGetVersion(&raw mut driver);
        (sys::cublasLtGetCudartVersion() / 1000 > driver as usize / 1000)
            .then_some("libcublasLt is from a later major version of CUDA than the NVIDIA driver")
    })
}

/// Whether cuBLAS takes the product. It refuses empty matrices.
pub fn serves(lhs: &CubeTensor, rhs: &CubeTensor) -> bool {
    is_cuda(&lhs.client) && obstacle().is_none() && len(lhs) > 0 && len(rhs) > 0
}

/// Whether cuBLAS can round a product of `operand` to `output`.
pub fn writes(operand: DType, output: DType) -> bool {
    [operand, DType::F32].contains(&output)
}

/// What the product is added to.
pub enum Start<'a> {
    Zero,
    /// One value per column, of the output's type.
    Bias(&'a CubeTensor),
    Output,
}

/// The tensor itself if BLAS can describe it, or else a copy.
fn described(tensor: CubeTensor) -> (Matrices, CubeTensor) {
    let describe = |tensor: &CubeTensor| Matrices::of(tensor.meta.shape(), tensor.meta.strides());
    let tensor = if describe(&tensor).is_some() { tensor } else { dense(tensor) };
    (describe(&tensor).expect("a dense tensor is a batch of matrices"), tensor)
}

/// Computes `lhs × rhs` into the leading rows of `output`, which must be dense and unshared.
pub fn multiply(lhs: CubeTensor, rhs: CubeTensor, output: CubeTensor, start: Start) -> CubeTensor {
    let shape = lhs.meta.shape();
    let (batches, rows) = (shape[..shape.len() - 2].iter().product(), shape[shape.len() - 2]);
    let [(left, lhs), (right, rhs), (whole, output)] = [lhs, rhs, output].map(described);
    assert!(!whole.transposed && rows <= whole.runs, "the product fits the output");
    let product =
        Product { batches, lhs: left, rhs: right, output: Matrices { runs: rows, ..whole } };
    let accumulate = matches!(start, Start::Output);
    let bias = if let Start::Bias(bias) = start { Some(dense(bias.clone())) } else { None };
    launch(product, [&lhs, &rhs, &output], bias.as_ref(), accumulate);
    output
}

fn launch(
    product: Product,
    [lhs, rhs, output]: [&CubeTensor; 3],
    bias: Option<&CubeTensor>,
    accumulate: bool,
) {
    let binding = |tensor: &CubeTensor| tensor.handle.clone().binding();
    let ([a, b, d], bias) = ([rhs, lhs, output].map(binding), bias.map(binding));
    let types = [lhs.dtype, output.dtype];
    enqueue(output, move |turn| {
        let addresses = [turn.address(a)?, turn.address(b)?, turn.address(d)?];
        let bias = bias.map(|bias| turn.address(bias)).transpose()?;
        let alignments = addresses.map(|address| 1 << address.trailing_zeros().min(8));
        let call = Call { product, types, alignments, has_bias: bias.is_some() };
        LIBRARY.with_borrow_mut(|library| {
            let library = match library {
                Some(library) => library,
                None => library.insert(Library::new().map_err(failure)?),
            };
            // SAFETY: the turn holds the buffers, and `product` was derived from their layouts.
            unsafe { library.run(turn, call, addresses, bias, accumulate) }
        })
    });
}

fn failure(error: impl std::fmt::Display) -> ServerError {
    let reason = format!("cuBLAS could not multiply: {error}");
    ServerError::Generic { reason, backtrace: Default::default() }
}

thread_local! {
    /// Each device has a thread of its own.
    static LIBRARY: RefCell<Option<Library>> = const { RefCell::new(None) };
}

/// All that decides which kernel cuBLAS takes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Call {
    product: Product,
    /// Of the operands and of the output.
    types: [DType; 2],
    alignments: [u32; 3],
    has_bias: bool,
}

/// One device's cuBLAS. Its handle lives as long as the device's context: to the end.
struct Library {
    handle: sys::cublasLtHandle_t,
    plans: HashMap<Call, Plan>,
}

impl Library {
    fn new() -> Outcome<Self> {
        Ok(Self { handle: lt::create_handle()?, plans: HashMap::new() })
    }

    /// # Safety
    /// The addresses must be those of buffers that `turn` holds, laid out as `call` says.
    unsafe fn run(
        &mut self,
        turn: &mut Turn,
        call: Call,
        [a, b, d]: [u64; 3],
        bias: Option<u64>,
        accumulate: bool,
    ) -> Result<(), ServerError> {
        if self.plans.len() >= MOST_PLANS {
            self.plans.clear();
        }
        let plan = match self.plans.entry(call) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Plan::new(self.handle, call).map_err(failure)?),
        };
        let size = plan.choice.workspaceSize;
        let workspace = if size > 0 { turn.scratch(size as u64)? } else { 0 };
        if let Some(bias) = bias {
            let setting = Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER;
            plan.descriptors.set(setting, bias).map_err(failure)?;
        }
        let Descriptors { operation, layouts, .. } = &plan.descriptors;
        let (alpha, beta, stream) = (1.0f32, f32::from(accumulate), turn.stream()?);
        // SAFETY: the caller vouches for the buffers. The stream puts the product after all that
        // wrote them, and before all that will read or reuse them.
        let launched = unsafe {
            lt::matmul(
                self.handle,
                *operation,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                a as _,
                layouts[0],
                b as _,
                layouts[1],
                d as _,
                layouts[2],
                d as _,
                layouts[2],
                &plan.choice.algo,
                workspace as _,
                size,
                stream.cast(),
            )
        };
        launched.map_err(failure)
    }
}

struct Plan {
    descriptors: Descriptors,
    choice: sys::cublasLtMatmulHeuristicResult_t,
}

impl Plan {
    /// cuBLAS counts by columns, where a tensor counts by rows. So it is asked for the transposed
    /// product: its A is the right operand, and its B the left.
    fn new(handle: sys::cublasLtHandle_t, call: Call) -> Outcome<Self> {
        let (Product { batches, lhs, rhs, output }, [input, result]) = (call.product, call.types);
        let mut made = Descriptors {
            operation: lt::create_matmul_desc(
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cudaDataType_t::CUDA_R_32F,
            )?,
            wishes: lt::create_matmul_pref()?,
            layouts: Vec::new(),
        };
        for (matrices, dtype) in [(rhs, input), (lhs, input), (output, result)] {
            made.add_layout(matrices, batches, dtype)?;
        }
        made.set(Setting::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(rhs.transposed))?;
        made.set(Setting::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(lhs.transposed))?;
        if call.has_bias {
            let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS;
            made.set(Setting::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
        }
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, MOST_WORKSPACE as u64)?;
        // Otherwise the parts of a split sum might be added up in 16 bits.
        let in_fp32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_fp32 as u32)?;
        let [a, b, d] = call.alignments;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a)?;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b)?;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, d)?;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d)?;
        let [a, b, d] = [0, 1, 2].map(|index| made.layouts[index]);
        // SAFETY: every descriptor is live.
        let choice = unsafe {
            lt::get_matmul_algo_heuristic(handle, made.operation, a, b, d, d, made.wishes)
        }?;
        Ok(Self { descriptors: made, choice })
    }
}

struct Descriptors {
    operation: sys::cublasLtMatmulDesc_t,
    wishes: sys::cublasLtMatmulPreference_t,
    layouts: Vec<sys::cublasLtMatrixLayout_t>,
}

impl Descriptors {
    fn set<T>(&self, setting: Setting, value: T) -> Result<(), lt::CublasError> {
        let bytes = (&raw const value).cast();
        // SAFETY: cuBLAS copies the value, and refuses one of the wrong size.
        unsafe { lt::set_matmul_desc_attribute(self.operation, setting, bytes, size_of::<T>()) }
    }

    fn wish<T>(&self, wish: Wish, value: T) -> Result<(), lt::CublasError> {
        let bytes = (&raw const value).cast();
        // SAFETY: as in `set`.
        unsafe { lt::set_matmul_pref_attribute(self.wishes, wish, bytes, size_of::<T>()) }
    }

    fn add_layout(&mut self, matrices: Matrices, batches: usize, dtype: DType) -> Outcome {
        let dtype = match dtype {
            DType::F16 => cudaDataType_t::CUDA_R_16F,
            DType::BF16 => cudaDataType_t::CUDA_R_16BF,
            DType::F32 => cudaDataType_t::CUDA_R_32F,
            other => return Err(format!("there are no products of {other:?}").into()),
        };
        let Matrices { run, runs, pitch, stride, .. } = matrices;
        let layout = lt::create_matrix_layout(dtype, run as u64, runs as u64, pitch as i64)?;
        self.layouts.push(layout);
        let (count, stride) = (i32::try_from(batches)?, stride as i64);
        // SAFETY: as in `set`.
        unsafe {
            let property = Property::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
            lt::set_matrix_layout_attribute(layout, property, (&raw const count).cast(), 4)?;
            let property = Property::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
            lt::set_matrix_layout_attribute(layout, property, (&raw const stride).cast(), 8)?;
        }
        Ok(())
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: each was created once, and nothing else refers to it. A launch copies what it
        // needs. These calls fail only for a null descriptor.
        unsafe {
            let _ = lt::destroy_matmul_desc(self.operation);
            let _ = lt::destroy_matmul_pref(self.wishes);
            for &layout in &self.layouts {
                let _ = lt::destroy_matrix_layout(layout);
            }
        }
    }
}
