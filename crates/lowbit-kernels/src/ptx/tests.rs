//! That the check sees every kernel, sees it as a card would, and can fail.

use std::collections::HashSet;
use std::path::Path;

use burn::tensor::DType;

use super::gpu::ARCHITECTURES;
use super::{Gpu, faults, source, source_file};
use crate::cube::*;

/// Holds `count` values at once. Unless `unrolled`, it indexes them at run time.
#[cube(launch, address_type = "dynamic")]
fn hoarding_kernel(
    mut x: LinearViewMut<'_, f32>,
    #[comptime] count: usize,
    #[comptime] unrolled: bool,
) {
    let mut held = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        held[i] = x.read(ABSOLUTE_POS + i);
    }
    sync_cube();
    #[unroll]
    for i in 0..count {
        if unrolled {
            x.write(ABSOLUTE_POS + i, held[count - 1 - i]);
        } else {
            x.write(ABSOLUTE_POS + i, held[(ABSOLUTE_POS + i) % count]);
        }
    }
}

/// The faults on sm_75, in cubes of 1024, where a unit may have 64 registers.
fn hoarding_faults(count: usize, unrolled: bool) -> String {
    let faults = faults(&source_file(file!()), &[75], false, |gpu| {
        if gpu.dtype == DType::F32 {
            let x = gpu.floats([4096]);
            let Grid { client, count: cubes, address, .. } = Grid::units(len(&x), &[&x]);
            let dim = CubeDim::new_1d(1024);
            hoarding_kernel::launch(&client, cubes, dim, address, view(&x), count, unrolled);
        }
    });
    faults.concat()
}

#[test]
#[ignore = "needs ptxas"]
fn ptxas_reports_spilled_registers() {
    assert_eq!(hoarding_faults(4, true), "");
    let faults = hoarding_faults(72, true);
    assert!(faults.contains("spills") && !faults.contains(" 0 bytes spilled"), "{faults}");
}

#[test]
#[ignore = "needs ptxas"]
fn ptxas_reports_an_array_in_local_memory() {
    let faults = hoarding_faults(16, false);
    assert!(faults.contains("64 bytes of stack, 0 bytes spilled"), "{faults}");
}

#[test]
fn a_kernel_that_is_never_launched_is_a_fault() {
    let expected = ARCHITECTURES.map(|sm| format!("hoarding_kernel is never launched on sm_{sm}"));
    assert_eq!(faults(&source_file(file!()), &ARCHITECTURES, false, |_| {}), expected);
}

#[test]
fn every_file_of_kernels_but_this_one_has_a_check() {
    let unchecked = source::unchecked_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert_eq!(unchecked, [source_file(file!())], "end each in a `crate::ptx::check!`");
}

#[test]
fn a_shared_variant_meets_each_architecture_layout_and_address_width_in_warps_of_32() {
    for variant in 0..4 {
        let (mut architectures, mut layouts, mut addresses) =
            (Vec::new(), HashSet::new(), HashSet::new());
        for gpu in
            Gpu::all(&ARCHITECTURES).filter(|gpu| gpu.share(0..4).any(|shared| shared == variant))
        {
            let x = gpu.floats([64, 32]);
            let grid = Grid::warps(64, &[&x]);
            assert_eq!(grid.warp, 32);
            architectures.push(gpu.arch);
            layouts.insert(x.meta.strides().to_vec());
            addresses.insert(grid.address);
        }
        assert_eq!(architectures, ARCHITECTURES);
        assert_eq!(layouts, [vec![32, 1], vec![40, 1], vec![1, 64]].into());
        assert_eq!(addresses, [AddressType::U32, AddressType::U64].into());
    }
}
