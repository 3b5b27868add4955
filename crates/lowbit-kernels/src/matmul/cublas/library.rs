//! A device's cuBLASLt: its descriptions of products, and the kernel that it has chosen for each.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::error::Error;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use burn::tensor::DType;
use cubecl::server::ServerError;

use crate::cuda::cublas::{self as lt, CublasLt, DataType, Property, Setting, Wish};
use crate::cuda::queue::Turn;
use crate::matmul::strided::{Matrices, Product};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// What NVIDIA recommends for Hopper. Only the few products that use it allocate it.
const MOST_WORKSPACE: usize = 32 << 20;
/// Generation meets a new shape at every token.
pub const MOST_PLANS: usize = 4096;
const BIAS: Setting = Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER;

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
pub struct Call {
    pub product: Product,
    /// Of the operands and of the output.
    pub types: [DType; 2],
    /// Those of the [`Addresses`], in their order.
    pub alignments: [u32; 5],
    pub epilogue: Epilogue,
}

/// What a call does with its vector.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Epilogue {
    None,
    Bias,
    RowSums,
}

/// In cuBLAS's letters, D = A · B + C.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub a: u64,
    pub b: u64,
    pub c: Option<u64>,
    pub d: u64,
    pub vector: u64,
}

/// One device's cuBLAS. Its handle lives as long as the device's context: to the end.
pub struct Library {
    lt: &'static CublasLt,
    handle: lt::Handle,
    plans: HashMap<Call, Option<Plan>>,
}

impl Library {
    fn new() -> Outcome<Self> {
        let (lt, mut handle) = (lt::library()?, null_mut());
        // SAFETY: this writes one pointer.
        lt.check(unsafe { (lt.create)(&raw mut handle) })?;
        Ok(Self { lt, handle, plans: HashMap::new() })
    }

    /// That of this thread's device, whose context must be current.
    pub fn with<T>(
        work: impl FnOnce(&mut Self) -> Result<T, ServerError>,
    ) -> Result<T, ServerError> {
        LIBRARY.with_borrow_mut(|library| match library {
            Some(library) => work(library),
            None => work(library.insert(Self::new().map_err(failure)?)),
        })
    }

    /// Only the alignment of `vector` counts.
    pub fn has_kernel(&mut self, call: Call, vector: u64) -> Result<bool, ServerError> {
        Ok(self.plan(call, vector)?.is_some())
    }

    fn plan(&mut self, call: Call, vector: u64) -> Result<Option<&Plan>, ServerError> {
        if self.plans.len() >= MOST_PLANS {
            self.plans.clear();
        }
        let plan = match self.plans.entry(call) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Plan::new(self.lt, self.handle, call, vector).map_err(failure)?)
            }
        };
        Ok(plan.as_ref())
    }

    /// # Safety
    /// The addresses must be those of buffers that `turn` holds, laid out as `call` says.
    pub unsafe fn run(
        &mut self,
        turn: &mut Turn,
        call: Call,
        Addresses { a, b, c, d, vector }: Addresses,
    ) -> Result<(), ServerError> {
        let (lt, handle) = (self.lt, self.handle);
        let lacking = || failure(format!("it has no kernel for {:?}", call.product));
        let plan = self.plan(call, vector)?.ok_or_else(lacking)?;
        let size = plan.choice.workspaceSize;
        let workspace = if size > 0 { turn.scratch(size as u64)? } else { 0 };
        if call.epilogue != Epilogue::None {
            plan.descriptors.set(BIAS, vector).map_err(failure)?;
        }
        let Descriptors { operation, layouts: [a_layout, b_layout, d_layout], .. } =
            plan.descriptors;
        let (alpha, beta, stream) = (1.0f32, f32::from(c.is_some()), turn.stream()?);
        // SAFETY: the caller vouches for the buffers. The stream puts the product after all that
        // wrote them, and before all that will read or reuse them.
        let status = unsafe {
            (lt.multiply)(
                handle,
                operation,
                &alpha,
                a,
                a_layout,
                b,
                b_layout,
                &beta,
                c.unwrap_or(d),
                d_layout,
                d,
                d_layout,
                &plan.choice.algo,
                workspace,
                size,
                stream,
            )
        };
        lt.check(status).map_err(failure)
    }
}

struct Plan {
    descriptors: Descriptors,
    choice: lt::Choice,
}

impl Plan {
    /// cuBLAS counts by columns, where a tensor counts by rows. So it is asked for the transposed
    /// product: its A is the right operand, and its B the left. `None` if it has no kernel.
    fn new(
        lt: &'static CublasLt,
        handle: lt::Handle,
        call: Call,
        vector: u64,
    ) -> Outcome<Option<Self>> {
        let (Product { batches, lhs, rhs, output }, [input, result]) = (call.product, call.types);
        let mut made = Descriptors::new(lt)?;
        for (place, operand) in
            [(rhs, input), (lhs, input), (output, result)].into_iter().enumerate()
        {
            made.lay_out(place, operand, batches)?;
        }
        made.set(Setting::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(rhs.transposed))?;
        made.set(Setting::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(lhs.transposed))?;
        let epilogue = match call.epilogue {
            Epilogue::None => None,
            Epilogue::Bias => Some(lt::Epilogue::CUBLASLT_EPILOGUE_BIAS),
            Epilogue::RowSums => Some(lt::Epilogue::CUBLASLT_EPILOGUE_BGRADB),
        };
        if let Some(epilogue) = epilogue {
            made.set(Setting::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
            // The heuristic takes the vector's alignment from this.
            made.set(BIAS, vector)?;
        }
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, MOST_WORKSPACE as u64)?;
        // Otherwise the parts of a split sum might be added up in 16 bits.
        let in_fp32 = lt::Reduction::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_fp32)?;
        let [a, b, c, d, _] = call.alignments;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a)?;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b)?;
        made.wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c)?;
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
        // SAFETY: zeros are a valid choice, and so is what was written over them.
        Ok((found > 0).then(|| Self { descriptors: made, choice: unsafe { choice.assume_init() } }))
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
