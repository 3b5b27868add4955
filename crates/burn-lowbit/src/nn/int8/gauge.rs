//! Measures what INT8 costs each product, in the steps that the monitor reads.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::module::ParamId;
use burn::tensor::{DType, Int, Tensor};
use lowbit_kernels::{Arithmetic, LinearProduct, Operand, SquareSums};

use crate::Error;

/// Rows of a product that are taken both ways. Each has its own scale, so its error is the same as
/// in the whole product.
const ROWS: usize = 32;

type Key = (ParamId, LinearProduct);
/// The sums of squares of a product's error, and of its true values.
type Squares = HashMap<Key, Tensor<1>>;

/// Holds nothing while it is off.
#[derive(Clone, Debug, Default)]
pub(crate) struct Gauge(Arc<Mutex<Option<Squares>>>);

impl Gauge {
    fn lock(&self) -> MutexGuard<'_, Option<Squares>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Forgets what it has measured.
    pub fn switch(&self, on: bool) {
        *self.lock() = on.then(Squares::new);
    }

    /// Measures a product, if it is on and this is the layer's first such product since.
    pub fn measure(&self, id: ParamId, product: LinearProduct, lhs: &Tensor<2>, rhs: &Operand) {
        let Some(squares) = &mut *self.lock() else { return };
        squares.entry((id, product)).or_insert_with(|| {
            let count = lhs.dims()[0];
            let rows: Vec<_> =
                (0..count).step_by(count.div_ceil(ROWS)).map(|row| row as i32).collect();
            let rows = Tensor::<1, Int>::from_data(&rows[..], (&lhs.device(), DType::I32));
            let sample = lhs.clone().select(0, rows);
            let take = |arithmetic| product.take(arithmetic, sample.clone(), rhs, None, DType::F32);
            let exact = take(Arithmetic::Float);
            let mut sums = SquareSums::default();
            sums.push(take(Arithmetic::Int8) - exact.clone());
            sums.push(exact);
            sums.finish().expect("it has two tensors")
        });
    }

    /// Switches it off, and returns the relative L2 error of each product that was not all zeros.
    pub fn read(&self) -> Result<HashMap<Key, f64>, Error> {
        let (keys, squares): (Vec<_>, Vec<_>) = self.lock().take().into_iter().flatten().unzip();
        let Some(device) = squares.first().map(Tensor::device) else {
            return Ok(HashMap::new());
        };
        let squares = squares.into_iter().map(|squares| squares.to_device(&device)).collect();
        let values: Vec<f64> = Tensor::cat(squares, 0).try_into_vec_as().map_err(Error::device)?;
        let errors = values.as_chunks().0.iter().map(|[error, exact]| (error / exact).sqrt());
        Ok(keys.into_iter().zip(errors).filter(|(_, error)| error.is_finite()).collect())
    }
}
