//! Frozen matrices, from floats or from what a checkpoint holds of them.

use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_lowbit::nn::Coded;
use burn_lowbit::{DynamicMap, Int8Matrix, Nf4Matrix, Quantized};
use neox_config::Parameter;

/// The codes of `matrix`, if its `data` is no floats: `I8` stands for INT8, and `U8` for NF4, two codes to
/// a byte. `fetch` is then asked for their [scales](Parameter::scales), or [NF4's](Parameter::nf4_scales).
///
/// # Panics
/// If any of these has another type or length than that form has.
pub fn stored_codes<E>(
    matrix: &Parameter,
    data: &TensorData,
    device: &Device,
    mut fetch: impl FnMut(&Parameter) -> Result<TensorData, E>,
) -> Result<Option<Coded>, E> {
    Ok(match data.dtype() {
        DType::I8 => {
            let scales = tensor(fetch(&matrix.scales())?, device);
            Some(Coded::Int8(Int8Matrix::from_codes(data.as_slice().expect("it is I8"), scales)))
        }
        DType::U8 => {
            let [codes, peaks, offset] = matrix.nf4_scales().map(|it| fetch(&it));
            let scales = Quantized {
                codes: Tensor::from_data(codes?, (device, DType::U8)),
                scales: tensor(peaks?, device),
                map: DynamicMap::Signed,
            };
            let (offset, dims) = (tensor(offset?, device), [matrix.shape[0], matrix.shape[1]]);
            Some(Coded::Nf4(Nf4Matrix::from_packed(data.as_bytes(), scales, offset, dims)))
        }
        _ => None,
    })
}

/// `data` on `device`, in its own type and not the device's default.
pub(crate) fn tensor<const D: usize>(data: TensorData, device: &Device) -> Tensor<D> {
    let dtype = data.dtype();
    Tensor::from_data(data, (device, dtype))
}
