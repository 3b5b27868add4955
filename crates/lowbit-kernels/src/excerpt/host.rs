use burn::tensor::DType;
use burn_flex::FlexTensor;

use super::Picks;
use crate::host::Floats;

pub fn pick((x, picks): (FlexTensor, Picks)) -> Vec<f32> {
    let fill = |place: usize, values: &mut [f32]| match x.dtype() {
        DType::U8 => {
            let bytes = &x.bytes()[place..];
            values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = byte.into());
        }
        _ => Floats::storage(&x).widen(place, values),
    };
    let layout = x.layout();
    let place = |mut index: usize| {
        let mut place = layout.start_offset() as isize;
        for (size, stride) in layout.shape().iter().zip(layout.strides()).rev() {
            place += (index % size) as isize * stride;
            index /= size;
        }
        place as usize
    };
    // So many picked elements are neighbours in storage.
    let stretch = if x.is_contiguous() { picks.run } else { 1 };
    let mut picked = vec![0.0; picks.len()];
    for (index, run) in picked.chunks_mut(picks.run).enumerate() {
        let block = (picks.first + index % picks.count * picks.stride) % picks.blocks;
        let start = index / picks.count * picks.pitch + block * picks.run;
        for (offset, values) in run.chunks_mut(stretch).enumerate() {
            fill(place(start + offset), values);
        }
    }
    picked
}
