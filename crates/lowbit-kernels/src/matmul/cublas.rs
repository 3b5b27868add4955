//! Products through cuBLASLt, which has tensor-core kernels for every NVIDIA card and needs no
//! tuning. CubeCL's own do not use Hopper's `wgmma`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::error::Error;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use burn::tensor::DType;
use cubecl::server::ServerError;

use super::strided::{Matrices, Product};
use crate::cube::{CubeTensor, dense, len};
use crate::cuda::cublas::{self as lt, CublasLt, DataType, Property, Setting, Wish};
use crate::cuda::is_cuda;
use crate::cuda::queue::{Turn, enqueue};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// What NVIDIA recommends for Hopper. Only the few products that use it allocate it.
const MOST_WORKSPACE: usize = 32 << 20;
/// Generation meets a new shape at every token.
const MOST_PLANS: usize = 4096;
const BIAS: Setting = Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER;

/// Whether cuBLAS takes the product. It refuses empty matrices.
pub fn serves(lhs: &CubeTensor, rhs: &CubeTensor) -> bool {
    is_cuda(&lhs.client) && lt::library().is_ok() && len(lhs) > 0 && len(rhs) > 0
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

    let binding = |tensor: &CubeTensor| tensor.handle.clone().binding();
    let ([a, b, d], bias) = ([&rhs, &lhs, &output].map(binding), bias.as_ref().map(binding));
    let types = [lhs.dtype, output.dtype];
    enqueue(&output, move |turn| {
        let addresses = [turn.address(a)?, turn.address(b)?, turn.address(d)?];
        let bias = bias.map(|bias| turn.address(bias)).transpose()?;
        let alignment = |address: u64| 1 << address.trailing_zeros().min(8);
        let (alignments, bias_alignment) = (addresses.map(alignment), bias.map(alignment));
        let call = Call { product, types, alignments, bias_alignment };
        LIBRARY.with_borrow_mut(|library| {
            let library = match library {
                Some(library) => library,
                None => library.insert(Library::new().map_err(failure)?),
            };
            // SAFETY: the turn holds the buffers, and `product` was derived from their layouts.
            unsafe { library.run(turn, call, addresses, bias, accumulate) }
        })
    });
    output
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
    bias_alignment: Option<u32>,
}

/// One device's cuBLAS. Its handle lives as long as the device's context: to the end.
struct Library {
    lt: &'static CublasLt,
    handle: lt::Handle,
    plans: HashMap<Call, Plan>,
}

impl Library {
    fn new() -> Outcome<Self> {
        let (lt, mut handle) = (lt::library()?, null_mut());
        // SAFETY: this writes one pointer.
        lt.check(unsafe { (lt.create)(&raw mut handle) })?;
        Ok(Self { lt, handle, plans: HashMap::new() })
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
            Entry::Vacant(entry) => {
                entry.insert(Plan::new(self.lt, self.handle, call, bias).map_err(failure)?)
            }
        };
        let size = plan.choice.workspaceSize;
        let workspace = if size > 0 { turn.scratch(size as u64)? } else { 0 };
        if let Some(bias) = bias {
            plan.descriptors.set(BIAS, bias).map_err(failure)?;
        }
        let Descriptors { operation, layouts: [a_layout, b_layout, d_layout], .. } =
            plan.descriptors;
        let (alpha, beta, stream) = (1.0f32, f32::from(accumulate), turn.stream()?);
        // SAFETY: the caller vouches for the buffers. The stream puts the product after all that
        // wrote them, and before all that will read or reuse them.
        let status = unsafe {
            (self.lt.multiply)(
                self.handle,
                operation,
                &alpha,
                a,
                a_layout,
                b,
                b_layout,
                &beta,
                d,
                d_layout,
                d,
                d_layout,
                &plan.choice.algo,
                workspace,
                size,
                stream,
            )
        };
        self.lt.check(status).map_err(failure)
    }
}

struct Plan {
    descriptors: Descriptors,
    choice: lt::Choice,
}

impl Plan {
    /// cuBLAS counts by columns, where a tensor counts by rows. So it is asked for the transposed
    /// product: its A is the right operand, and its B the left.
    fn new(
        lt: &'static CublasLt,
        handle: lt::Handle,
        call: Call,
        bias: Option<u64>,
    ) -> Outcome<Self> {
        let (Product { batches, lhs, rhs, output }, [input, result]) = (call.product, call.types);
        let mut made = Descriptors::new(lt)?;
        for (place, operand) in
            [(rhs, input), (lhs, input), (output, result)].into_iter().enumerate()
        {
            made.lay_out(place, operand, batches)?;
        }
        made.set(Setting::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(rhs.transposed))?;
        made.set(Setting::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(lhs.transposed))?;
        if let Some(bias) = bias {
            made.set(Setting::CUBLASLT_MATMUL_DESC_EPILOGUE, lt::Epilogue::CUBLASLT_EPILOGUE_BIAS)?;
            // The heuristic takes the bias's alignment from this.
            made.set(BIAS, bias)?;
        }
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, MOST_WORKSPACE as u64)?;
        // Otherwise the parts of a split sum might be added up in 16 bits.
        let in_fp32 = lt::Reduction::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_fp32)?;
        let [a, b, d] = call.alignments;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a)?;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b)?;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, d)?;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d)?;

        let Descriptors { operation, wishes, layouts: [a, b, d], .. } = made;
        let (mut choice, mut found) = (MaybeUninit::zeroed(), 0);
        // SAFETY: every descriptor is live, and there is room for the one choice that is asked for.
        lt.check(unsafe {
            (lt.choose)(
                handle,
                operation,
                a,
                b,
                d,
                d,
                wishes,
                1,
                choice.as_mut_ptr(),
                &raw mut found,
            )
        })?;
        if found == 0 {
            return Err(format!("it has no kernel for {:?}", call.product).into());
        }
        // SAFETY: zeros are a valid choice, and so is what was written over them.
        Ok(Self { descriptors: made, choice: unsafe { choice.assume_init() } })
    }
}

/// Each is null until it is made.
struct Descriptors {
    lt: &'static CublasLt,
    operation: lt::Operation,
    wishes: lt::Wishes,
    layouts: [lt::Layout; 3],
}

impl Descriptors {
    fn new(lt: &'static CublasLt) -> Outcome<Self> {
        let mut made =
            Self { lt, operation: null_mut(), wishes: null_mut(), layouts: [null_mut(); 3] };
        let sums = lt::ComputeType::CUBLAS_COMPUTE_32F;
        // SAFETY: each call writes one pointer.
        unsafe {
            lt.check((lt.new_operation)(&raw mut made.operation, sums, DataType::CUDA_R_32F))?;
            lt.check((lt.new_wishes)(&raw mut made.wishes))?;
        }
        Ok(made)
    }

    fn set<T>(&self, setting: Setting, value: T) -> Result<(), String> {
        let bytes = (&raw const value).cast();
        // SAFETY: cuBLAS copies the value, and refuses one of the wrong size.
        self.lt.check(unsafe { (self.lt.set)(self.operation, setting, bytes, size_of::<T>()) })
    }

    fn wish<T>(&self, wish: Wish, value: T) -> Result<(), String> {
        let bytes = (&raw const value).cast();
        // SAFETY: as in `set`.
        self.lt.check(unsafe { (self.lt.wish)(self.wishes, wish, bytes, size_of::<T>()) })
    }

    fn lay_out(
        &mut self,
        place: usize,
        (matrices, dtype): (Matrices, DType),
        batches: usize,
    ) -> Outcome {
        let dtype = match dtype {
            DType::F16 => DataType::CUDA_R_16F,
            DType::BF16 => DataType::CUDA_R_16BF,
            DType::F32 => DataType::CUDA_R_32F,
            other => return Err(format!("there are no products of {other:?}").into()),
        };
        let (Matrices { run, runs, pitch, stride, .. }, lt) = (matrices, self.lt);
        let (layout, count, stride) =
            (&mut self.layouts[place], i32::try_from(batches)?, stride as i64);
        // SAFETY: the first call writes one pointer, and the others are as in `set`.
        unsafe {
            lt.check((lt.new_layout)(layout, dtype, run as u64, runs as u64, pitch as i64))?;
            let property = Property::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
            lt.check((lt.describe)(*layout, property, (&raw const count).cast(), 4))?;
            let property = Property::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
            lt.check((lt.describe)(*layout, property, (&raw const stride).cast(), 8))?;
        }
        Ok(())
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: each was created once, and nothing else refers to it. A launch copies what it needs.
        unsafe {
            if !self.operation.is_null() {
                (self.lt.drop_operation)(self.operation);
            }
            if !self.wishes.is_null() {
                (self.lt.drop_wishes)(self.wishes);
            }
            for layout in self.layouts.into_iter().filter(|layout| !layout.is_null()) {
                (self.lt.drop_layout)(layout);
            }
        }
    }
}
