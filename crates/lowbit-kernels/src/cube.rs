//! What the CubeCL kernels share: launch shapes, and reductions across a warp of units.
//!
//! Kernels reach their tensors through linear views, which honour strides, or make them [`dense`]
//! first. CUDA pads the rows of new tensors, so indexing any other buffer directly would be wrong
//! there and nowhere else.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::{DispatchDevice, TensorMetadata};
use burn::tensor::{DType, Device, Shape};
use burn_cubecl::CubeDevice;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
pub use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use cubecl::ir::features::Plane;
pub use cubecl::prelude::*;
pub use cubecl::std::tensor::layout::linear::{LinearView, LinearViewMut};

/// The launch shape of a kernel.
pub struct Grid {
    pub client: Client,
    pub count: CubeCount,
    pub dim: CubeDim,
    pub address: AddressType,
    /// Units that work on one item together.
    pub warp: usize,
}

impl Grid {
    /// One unit for each of `items`. `tensors` are those that may be the kernel's largest.
    pub fn units(items: usize, tensors: &[&CubeTensor]) -> Self {
        Self::new(items, 1, tensors)
    }

    /// One warp for each of `items`.
    pub fn warps(items: usize, tensors: &[&CubeTensor]) -> Self {
        Self::new(items, warp_size(&tensors[0].client), tensors)
    }

    /// One cube of `units` for each of `items`.
    pub fn cubes(items: usize, units: usize, tensors: &[&CubeTensor]) -> Self {
        Self::in_cubes_of(units as u32, items * units, warp_size(&tensors[0].client), tensors)
    }

    /// For warps of `warp` units: a power of two, up to [`warp_size`].
    pub fn new(items: usize, warp: usize, tensors: &[&CubeTensor]) -> Self {
        let size = CubeDim::new(&tensors[0].client, (items * warp).clamp(1, 1 << 20)).num_elems();
        Self::in_cubes_of(size, items * warp, warp, tensors)
    }

    fn in_cubes_of(size: u32, units: usize, warp: usize, tensors: &[&CubeTensor]) -> Self {
        // In one row: how a driver cuts a cube of several rows into planes is its own affair.
        let (client, dim) = (tensors[0].client.clone(), CubeDim::new_1d(size));
        let count = cubecl::calculate_cube_count_elemwise(&client, units, dim);
        let address = tensors.iter().map(|tensor| tensor.required_address_type()).max();
        Self { client, count, dim, address: address.unwrap_or_default(), warp }
    }
}

/// `launch!(kernel[grid](arguments))` starts a kernel on a [`Grid`], as Triton would write it.
macro_rules! launch {
    ($kernel:ident[$grid:expr]($($argument:expr),* $(,)?)) => {{
        let $crate::cube::Grid { client, count, dim, address, .. } = $grid;
        $kernel::launch(&client, count, dim, address, $($argument),*)
    }};
}
pub(crate) use launch;

/// A warp is CubeCL's plane on a GPU, and a single unit on a device without planes, such as the CPU
/// runtime. A kernel may divide it into smaller, logical ones.
pub fn warp_size(client: &Client) -> usize {
    // The smallest plane, since a driver may pick any size in its range.
    let plane = client.properties().hardware.plane_size_min as usize;
    // CubeCL does not vouch for a software driver's planes. They shuffle correctly, though, and
    // are the only way to test warps without a GPU.
    if client.features().plane.contains(Plane::Ops) || is_software(client) { plane } else { 1 }
}

/// `None` for a device that is not CubeCL's.
pub fn client_of(device: &Device) -> Option<Client> {
    match device.clone().inner().as_dispatch() {
        DispatchDevice::Cube(device) => Some(device.client()),
        _ => None,
    }
}

/// How many neighbours in a row of each of `tensors` a unit can load at once: 8 make the 16 bytes
/// of a GPU's widest load.
pub fn vector_width(tensors: &[&CubeTensor]) -> usize {
    let fits = |tensor: &CubeTensor, width: usize| {
        let (last, outer) = tensor.meta.strides().split_last().unwrap_or((&0, &[]));
        *last == 1 && outer.iter().chain([&row_length(tensor)]).all(|n| n.is_multiple_of(width))
    };
    let mut widths =
        [8, 4, 2].into_iter().filter(|&width| width <= widest_vector(&tensors[0].client));
    widths.find(|&width| tensors.iter().all(|tensor| fits(tensor, width))).unwrap_or(1)
}

/// The largest power of two that divides `run`: no vector up to that width spans two such runs.
pub fn alignment(run: usize) -> usize {
    1 << run.trailing_zeros()
}

pub fn widest_vector(client: &Client) -> usize {
    client.properties().hardware.max_vector_size.min(8)
}

/// Whether the device is CubeCL's CPU runtime or a software Vulkan driver.
pub fn is_software(client: &Client) -> bool {
    client.properties().identity.physical.is_none()
}

pub fn element(tensor: &CubeTensor) -> ElemType {
    dtype_to_storage_type(tensor.dtype)
}

pub fn len(tensor: &CubeTensor) -> usize {
    tensor.meta.num_elements()
}

/// The length of the last dimension.
pub fn row_length(tensor: &CubeTensor) -> usize {
    tensor.meta.shape().last().copied().unwrap_or(1)
}

/// A new tensor on the device of `neighbour`.
pub fn empty(neighbour: &CubeTensor, shape: impl Into<Shape>, dtype: DType) -> CubeTensor {
    let (client, device) = (neighbour.client.clone(), neighbour.device.clone());
    let tensor = empty_device_contiguous_dtype(client, device, shape.into(), dtype);
    crate::high_water::record(&tensor.client);
    tensor
}

pub fn empty_like(tensor: &CubeTensor, dtype: DType) -> CubeTensor {
    empty(tensor, tensor.shape(), dtype)
}

/// The table that is called `name`, whose `words` are uploaded once for each device.
pub fn constant(
    name: &'static str,
    words: impl FnOnce() -> Vec<u32>,
    neighbour: &CubeTensor,
) -> CubeTensor {
    static TABLES: LazyLock<Mutex<HashMap<(&str, CubeDevice), CubeTensor>>> =
        LazyLock::new(Mutex::default);
    let upload = || {
        let (client, device, words) = (neighbour.client.clone(), neighbour.device.clone(), words());
        let handle = client.create_from_slice(bytemuck::cast_slice(&words));
        CubeTensor::new_contiguous(client, device, [words.len()].into(), handle, DType::U32)
    };
    let mut tables = TABLES.lock().unwrap_or_else(PoisonError::into_inner);
    tables.entry((name, neighbour.device.clone())).or_insert_with(upload).clone()
}

/// The tensor itself if a kernel may overwrite it, or else a copy.
pub fn exclusive(tensor: CubeTensor) -> CubeTensor {
    if tensor.can_mut() && tensor.is_nonoverlapping() { tensor } else { tensor.copy() }
}

/// The tensor itself if its elements lie in order with no gaps, or else a copy.
pub fn dense(tensor: CubeTensor) -> CubeTensor {
    into_contiguous(tensor)
}

/// The memory of a [`dense`] tensor. Its length is not the tensor's: CUDA pads it at the end.
pub fn buffer(tensor: &CubeTensor) -> BufferArg {
    assert!(tensor.is_contiguous(), "only a dense tensor is a buffer");
    tensor.clone().into_buffer_arg()
}

/// `N` values in FP32, in which all arithmetic is done.
pub type Floats<N> = Vector<f32, N>;

#[cube]
pub fn widen<X: Float, N: Size>(values: Vector<X, N>) -> Floats<N> {
    Vector::cast_from(values)
}

/// The sum of a vector's elements.
#[cube]
pub fn total<N: Size>(values: Floats<N>) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for element in 0..N::value() {
        sum += values.extract(element);
    }
    sum
}

pub fn view(tensor: &CubeTensor) -> cubecl::std::tensor::layout::linear::LinearViewLaunch {
    tensor.clone().into_linear_view()
}

/// CUDA shuffles only among the units that are active, and after a loop of uneven length nothing
/// promises that all are. A software driver runs its planes in lockstep anyway, and on Mesa 26 this
/// barrier makes the shuffles after it give wrong results.
#[cube]
fn gather(#[comptime] warp: usize) {
    let device = comptime::device_properties();
    if comptime![warp > 1 && device.identity.physical.is_some()] {
        sync_plane();
    }
}

/// The sum over a warp, in each of its units.
#[cube]
pub fn warp_sum<N: Numeric>(value: N, #[comptime] warp: usize) -> N {
    gather(warp);
    let mut total = value;
    #[unroll]
    for round in 0..comptime![warp.ilog2()] {
        total += plane_shuffle_xor(total, 1u32 << round);
    }
    total
}

/// The maximum over a warp, in each of its units.
#[cube]
pub fn warp_max<N: Numeric>(value: N, #[comptime] warp: usize) -> N {
    gather(warp);
    let mut largest = value;
    #[unroll]
    for round in 0..comptime![warp.ilog2()] {
        let other = plane_shuffle_xor(largest, 1u32 << round);
        largest = select(other > largest, other, largest);
    }
    largest
}

#[cfg(all(test, feature = "vulkan"))]
mod tests {
    use burn::backend::ops::FloatTensorOps;

    use super::*;

    /// Otherwise no test would run a reduction across units.
    #[test]
    fn vulkan_has_warps_of_several_units() {
        let burn::backend::DispatchDevice::Cube(device) =
            burn::tensor::Device::vulkan(Default::default()).as_dispatch().clone()
        else {
            panic!("Vulkan is a CubeCL runtime");
        };
        let tensor = CubeBackend::float_empty([1].into(), &device, burn::tensor::FloatDType::F32);
        assert!(warp_size(&tensor.client) >= 4);
    }
}
