//! What the CubeCL kernels share: launch shapes, and reductions across a team of units.
//!
//! Kernels reach their tensors through linear views, which honour strides. CUDA pads the rows
//! of new tensors, so indexing a buffer directly would be wrong there and nowhere else.

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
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
    pub team: usize,
}

impl Grid {
    /// One unit for each of `items`. `tensors` are those that may be the kernel's largest.
    pub fn units(items: usize, tensors: &[&CubeTensor]) -> Self {
        Self::new(items, 1, tensors)
    }

    /// One team for each of `items`.
    pub fn teams(items: usize, tensors: &[&CubeTensor]) -> Self {
        Self::new(items, team_size(&tensors[0].client), tensors)
    }

    /// For teams of `team` units: a power of two, up to [`team_size`].
    pub fn new(items: usize, team: usize, tensors: &[&CubeTensor]) -> Self {
        let client = tensors[0].client.clone();
        let dim = CubeDim::new(&client, (items * team).clamp(1, 1 << 20));
        let count = cubecl::calculate_cube_count_elemwise(&client, items * team, dim);
        let address = tensors.iter().map(|tensor| tensor.required_address_type()).max();
        Self { client, count, dim, address: address.unwrap_or_default(), team }
    }
}

/// A team is adjacent units of one plane on a GPU, and a single unit on a device without planes,
/// such as the CPU runtime.
pub fn team_size(client: &Client) -> usize {
    // The smallest plane, since a driver may pick any size in its range.
    let plane = client.properties().hardware.plane_size_min as usize;
    // CubeCL does not vouch for a software driver's planes. They shuffle correctly, though, and
    // are the only way to test teams without a GPU.
    if client.features().plane.contains(Plane::Ops) || is_software(client) { plane } else { 1 }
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
    empty_device_contiguous_dtype(client, device, shape.into(), dtype)
}

pub fn empty_like(tensor: &CubeTensor, dtype: DType) -> CubeTensor {
    empty(tensor, tensor.shape(), dtype)
}

/// The tensor itself if a kernel may overwrite it, or else a copy.
pub fn exclusive(tensor: CubeTensor) -> CubeTensor {
    if tensor.can_mut() && tensor.is_nonoverlapping() { tensor } else { tensor.copy() }
}

pub fn view(tensor: &CubeTensor) -> cubecl::std::tensor::layout::linear::LinearViewLaunch {
    tensor.clone().into_linear_view()
}

/// CUDA shuffles only among the units that are active, and after a loop of uneven length nothing
/// promises that all are.
#[cube]
fn gather(#[comptime] team: usize) {
    if comptime![team > 1] {
        sync_plane();
    }
}

/// The sum over a team, in each of its units.
#[cube]
pub fn team_sum(value: f32, #[comptime] team: usize) -> f32 {
    gather(team);
    let mut total = value;
    #[unroll]
    for round in 0..comptime![team.ilog2()] {
        total += plane_shuffle_xor(total, 1u32 << round);
    }
    total
}

/// The maximum over a team, in each of its units.
#[cube]
pub fn team_max<N: Numeric>(value: N, #[comptime] team: usize) -> N {
    gather(team);
    let mut largest = value;
    #[unroll]
    for round in 0..comptime![team.ilog2()] {
        let other = plane_shuffle_xor(largest, 1u32 << round);
        largest = select(other > largest, other, largest);
    }
    largest
}

/// For the `count` values from `start` on: their maximum, and the sum of
/// e^(scale · (value - maximum)), in each unit of the team.
#[cube]
pub fn max_and_exp_sum(
    values: &LinearView<'_, f32>,
    start: usize,
    count: usize,
    scale: f32,
    #[comptime] team: usize,
) -> (f32, f32) {
    let mut largest = values.read(start);
    for i in range_stepped(ABSOLUTE_POS % team, count, team) {
        let value = values.read(start + i);
        largest = select(value > largest, value, largest);
    }
    let max = team_max::<f32>(largest, team);
    let mut sum = 0.0f32;
    for i in range_stepped(ABSOLUTE_POS % team, count, team) {
        sum += f32::exp((values.read(start + i) - max) * scale);
    }
    (max, team_sum(sum, team))
}

#[cfg(all(test, feature = "vulkan"))]
mod tests {
    use burn::backend::ops::FloatTensorOps;

    use super::*;

    /// Otherwise no test would run a reduction across units.
    #[test]
    fn vulkan_has_teams_of_several_units() {
        let burn::backend::DispatchDevice::Cube(device) =
            burn::tensor::Device::vulkan(Default::default()).as_dispatch().clone()
        else {
            panic!("Vulkan is a CubeCL runtime");
        };
        let tensor = CubeBackend::float_empty([1].into(), &device, burn::tensor::FloatDType::F32);
        assert!(team_size(&tensor.client) >= 4);
    }
}
