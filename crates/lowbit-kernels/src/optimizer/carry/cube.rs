use super::CarryKernels;
use super::codec::{Motion, MotionLaunch, gap, moved, reach, steps};
use crate::cube::*;
use crate::optimizer::cube::gate::through;
use crate::optimizer::cube::variant::sign_extend;
use crate::optional::Optional;

type Four = Const<4>;

/// The codes of one word of a row, and their gaps.
#[cube]
fn read_word<X: Float, N: Size>(
    k: &Motion,
    word: i32,
    carry: Vector<u8, Four>,
    scales: (f32, f32),
    drive: &LinearView<'_, Vector<X, N>>,
    first: usize,
    end: usize,
) -> (Floats<Four>, Floats<Four>) {
    let width = N::value();
    let carry = Vector::<u32, Four>::cast_from(carry);
    let mut codes = Floats::<Four>::new(0.0f32);
    let mut gaps = Floats::<Four>::new(0.0f32);
    #[unroll]
    for part in 0..comptime![4 / width] {
        // The padding stays zero.
        if first + part * width < end {
            let values = widen(drive.read(first / width + part));
            #[unroll]
            for element in 0..width {
                let place = comptime![part * width + element];
                let byte = (word >> comptime![8 * place as i32]) & 0xff;
                let code = f32::cast_from(sign_extend(byte as u32, 8u32));
                let carried = f32::cast_from(sign_extend(carry.extract(place), 8u32)) * scales.1;
                codes.insert(place, code);
                gaps.insert(place, gap(k, code * scales.0, carried, values.extract(element)));
            }
        }
    }
    (codes, gaps)
}

/// One warp per row, which it reads twice.
#[cube(launch, address_type = "dynamic")]
fn move_codes_kernel<X: Float, N: Size>(
    words: &mut [i32],
    scales: &mut [f32],
    carry: &mut [Vector<u8, Four>],
    carry_scales: &mut [f32],
    drive: LinearView<'_, Vector<X, N>>,
    gate: ComptimeOption<Box<[f32]>>,
    k: Motion,
    rows: usize,
    columns: usize,
    pitch: usize,
    #[comptime] warp: usize,
    #[define(X)] _type: ElemType,
) {
    let (row, unit) = (ABSOLUTE_POS / warp, ABSOLUTE_POS % warp);
    if row >= rows || through(&gate, 1.0f32).1 {
        terminate!();
    }
    let (scale, carry_scale) = (scales[row] * k.keep, carry_scales[row] * k.keep);
    let (start, end) = (row * columns, (row + 1) * columns);
    let mut peak = 0u32;
    let mut widest = 0u32;
    for index in range_stepped(unit, pitch, warp) {
        let (at, first) = (row * pitch + index, start + 4 * index);
        let (codes, gaps) =
            read_word(&k, words[at], carry[at], (scale, carry_scale), &drive, first, end);
        #[unroll]
        for place in 0..4usize {
            peak = max(peak, reach(codes.extract(place) * scale, gaps.extract(place)));
            widest = max(widest, u32::reinterpret(f32::abs(gaps.extract(place))));
        }
    }
    let peak = f32::reinterpret(warp_max::<u32>(peak, warp));
    let steps = steps(scale, peak, f32::reinterpret(warp_max::<u32>(widest, warp)));
    for index in range_stepped(unit, pitch, warp) {
        let (at, first) = (row * pitch + index, start + 4 * index);
        let (codes, gaps) =
            read_word(&k, words[at], carry[at], (scale, carry_scale), &drive, first, end);
        let mut word = 0i32;
        let mut bytes = Vector::<u32, Four>::new(0u32);
        #[unroll]
        for place in 0..4usize {
            let new = moved(&k, &steps, codes.extract(place), gaps.extract(place), first + place);
            word |= (new.0 & 0xff) << comptime![8 * place as i32];
            bytes.insert(place, (new.1 & 0xff) as u32);
        }
        words[at] = word;
        carry[at] = Vector::cast_from(bytes);
    }
    // Every unit has read the old scales by now, since a reduction waits for the whole warp.
    if unit == 0 {
        scales[row] = steps.weight;
        carry_scales[row] = steps.carry;
    }
}

impl CarryKernels for CubeBackend {
    fn move_codes(
        words: CubeTensor,
        scales: CubeTensor,
        carry: CubeTensor,
        carry_scales: CubeTensor,
        drive: CubeTensor,
        gate: Optional<Self>,
        k: Motion,
    ) -> (CubeTensor, CubeTensor, CubeTensor, CubeTensor) {
        let [words, scales, carry, carry_scales] =
            [words, scales, carry, carry_scales].map(|tensor| dense(exclusive(tensor)));
        // It comes so from the kernel before. Following strides too would spill registers.
        let drive = dense(drive);
        let grid = Grid::warps(len(&scales), &[&drive, &carry]);
        launch!(move_codes_kernel[grid](
            vector_width(&[&drive]).min(4),
            buffer(&words),
            buffer(&scales),
            buffer(&carry),
            buffer(&carry_scales),
            view(&drive),
            gate.get().as_ref().map(buffer).into(),
            MotionLaunch::new(k.keep, k.gain, k.less, k.release, k.phase),
            len(&scales),
            row_length(&drive),
            row_length(&words),
            grid.warp,
            element(&drive),
        ));
        (words, scales, carry, carry_scales)
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    use burn::tensor::DType;

    let vector = |len: usize| gpu.tensor([len], DType::F32);
    let (words, carry) = (gpu.tensor([3072, 192], DType::I32), gpu.tensor([3072 * 768], DType::U8));
    let k = Motion { keep: 1.0, gain: 1.0, less: 1.0, release: 2.0, phase: 0 };
    let (drive, gate) = (gpu.floats([3072, 768]), Optional::Present(vector(1)));
    CubeBackend::move_codes(words, vector(3072), carry, vector(3072), drive, gate, k);
});
