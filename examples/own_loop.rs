//! Fits a small network from `burn::nn` to a curve, in FP16 with 8-bit AdamW and a loop
//! of its own.
//!
//! Run it with `cargo run --release --example own_loop`.

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::activation::relu;
use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_lowbit::{AdamWConfig, LowbitConfig, Precision, StepOutcome};

#[derive(Module, Debug)]
struct Network {
    input: Linear,
    hidden: Linear,
    output: Linear,
}

impl Network {
    fn new(width: usize, device: &Device) -> Self {
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        Self { input: linear(1, width), hidden: linear(width, width), output: linear(width, 1) }
    }

    /// The input goes in as FP16, and the result comes out as FP32 for the loss.
    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let x = relu(self.input.forward(x.cast(DType::F16)));
        self.output.forward(relu(self.hidden.forward(x))).cast(DType::F32)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::flex().autodiff();
    device.seed(1);
    let (mut network, mut optimizer) = LowbitConfig::new(AdamWConfig::new())
        .with_precision(Precision::Fp16)
        .with_clip_norm(Some(1.0))
        .init(Network::new(128, &device))?;

    let mut last_loss = f64::NAN;
    for step in 1..=300 {
        let x = Tensor::<2>::random([256, 1], Distribution::Uniform(-3.0, 3.0), &device);
        let loss = (network.forward(x.clone()) - x.sin()).square().mean();

        let mut gradients = optimizer.begin_step(1);
        gradients.backward(&network, loss);
        // Counting only the steps that were not skipped makes the schedule wait for those.
        let lr = 2e-3 * (1.0 - optimizer.updates() as f64 / 300.0);
        let report;
        (network, report) = optimizer.step(lr, network, gradients)?;

        last_loss = report.loss;

        if let StepOutcome::Skipped { parameter } = &report.outcome {
            println!(
                "step {step:3}: skipped, `{parameter}` overflowed at scale {}",
                report.loss_scale
            );
        } else if step % 50 == 0 {
            println!("step {step:3}: loss {:.5}", report.loss);
        }
    }
    if last_loss < 0.01 { Ok(()) } else { Err("the network has not learned".into()) }
}
