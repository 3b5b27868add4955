use super::SoftCapKernels;
use crate::Scoring;
use crate::attention::scoring::cube::{Cap, cap};
use crate::cube::*;

#[cube(launch, address_type = "dynamic")]
fn cap_kernel<N: Size>(
    x: LinearView<'_, Vector<f32, N>>,
    mut output: LinearViewMut<'_, Vector<f32, N>>,
    cap: Cap,
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let mut values = x.read(ABSOLUTE_POS);
        #[unroll]
        for element in 0..N::value() {
            values.insert(element, cap.apply(values.extract(element)));
        }
        output.write(ABSOLUTE_POS, values);
    }
}

#[cube(launch, address_type = "dynamic")]
fn cap_gradient_kernel<G: Float, N: Size>(
    grad: LinearView<'_, Vector<G, N>>,
    capped: LinearView<'_, Vector<f32, N>>,
    mut output: LinearViewMut<'_, Vector<G, N>>,
    cap: Cap,
    #[define(G)] _type: ElemType,
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let (mut values, capped) = (widen(grad.read(ABSOLUTE_POS)), capped.read(ABSOLUTE_POS));
        #[unroll]
        for element in 0..N::value() {
            values.insert(element, cap.chain(values.extract(element), capped.extract(element)));
        }
        output.write(ABSOLUTE_POS, Vector::cast_from(values));
    }
}

impl SoftCapKernels for CubeBackend {
    fn cap_softly(x: CubeTensor, scoring: Scoring) -> CubeTensor {
        let in_place = x.can_mut() && x.is_nonoverlapping();
        let output = if in_place { x.clone() } else { empty_like(&x, x.dtype) };
        let width = vector_width(&[&x]);
        let grid = Grid::units(len(&x) / width, &[&x, &output]);
        let written = if in_place { x.as_linear_view_alias(0) } else { view(&output) };
        launch!(cap_kernel[grid](width, view(&x), written, cap(scoring)));
        output
    }

    fn cap_gradient(grad: CubeTensor, capped: CubeTensor, scoring: Scoring) -> CubeTensor {
        let in_place = grad.can_mut() && grad.is_nonoverlapping();
        let output = if in_place { grad.clone() } else { empty_like(&grad, grad.dtype) };
        let width = vector_width(&[&grad, &capped]);
        let grid = Grid::units(len(&grad) / width, &[&grad, &capped]);
        let written = if in_place { grad.as_linear_view_alias(0) } else { view(&output) };
        launch!(cap_gradient_kernel[grid](
            width,
            view(&grad),
            view(&capped),
            written,
            cap(scoring),
            element(&grad)
        ));
        output
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let scoring = Scoring { scale: 1.0, cap: Some(30.0) };
    let capped =
        CubeBackend::cap_softly(gpu.tensor([512, 8192], burn::tensor::DType::F32), scoring);
    CubeBackend::cap_gradient(gpu.floats([512, 8192]), capped, scoring);
});
