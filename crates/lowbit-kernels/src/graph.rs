//! CUDA graphs: launches that are recorded once, and then replayed by one call.

use std::thread::{self, ThreadId};

use burn::backend::{Backend, BackendGraph, Dispatch, DispatchTensor};
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Device, Int, Tensor};

use crate::autodiff::raw;

/// The launches of some work, with the addresses and the scalars that it had when it was recorded.
///
/// No page of the pool that they touch serves anything else until it is dropped.
#[derive(Debug)]
pub struct Graph {
    launches: BackendGraph<Dispatch>,
    device: Device,
    /// A stream belongs to a thread.
    thread: ThreadId,
    weights: Vec<u64>,
}

impl Graph {
    /// Records `work`, which reads the parameters of `module` on `device`. It must change nothing that it
    /// reads, and read nothing back to the host. Each replay fills the tensors that it has returned.
    ///
    /// `work` is called twice: a recording cannot allocate, so a rehearsal first fills the pool.
    ///
    /// # Errors
    /// If the device is not CUDA's, or has refused the recording.
    pub fn record<T>(
        device: &Device,
        module: &impl Module,
        mut work: impl FnMut() -> T,
    ) -> Result<(Self, T), String> {
        let device = device.clone().inner();
        if !is_cuda(&device) {
            return Err("the device is not CUDA's".to_owned());
        }
        let on = device.as_dispatch();
        Dispatch::graph_prepare(on).map_err(|error| error.to_string())?;
        // Fusion would leave out what is dropped before it has run.
        let (rehearsal, done) = (work(), device.sync());
        drop(rehearsal);
        let output = done.and_then(|()| Dispatch::graph_start_capture(on)).map(|()| work());
        // This also ends a recording that has failed, or has not begun.
        let launches = Dispatch::graph_stop_capture(on);
        let (output, launches) =
            output.and_then(|it| Ok((it, launches?))).map_err(|error| error.to_string())?;
        let (thread, weights) = (thread::current().id(), addresses(module)?);
        Ok((Self { launches, device, thread, weights }, output))
    }

    /// Queues the launches again. First, each pair of `inputs` has the values of its second written over
    /// those of its first, which the work reads, in every handle to them.
    ///
    /// # Errors
    /// If the parameters of `module` are not where they were, this is another thread, or the device refuses.
    ///
    /// # Panics
    /// If a pair differs in shape or type.
    pub fn replay<'a>(
        &self,
        module: &impl Module,
        inputs: impl IntoIterator<Item = [&'a Tensor<2, Int>; 2]>,
    ) -> Result<(), String> {
        if thread::current().id() != self.thread {
            return Err("another thread has recorded it".to_owned());
        } else if addresses(module)? != self.weights {
            return Err("the weights are no longer where it reads them".to_owned());
        }
        for [to, from] in inputs {
            assert_eq!((to.dims(), to.dtype()), (from.dims(), from.dtype()), "an input's form");
            #[cfg(feature = "cuda")]
            cuda::overwrite([to, from].map(|it| raw(it.clone())));
        }
        // SAFETY: CubeCL guards every page that the launches touch, so none of their memory has gone to
        // another tensor. This thread's stream orders them among all other work on the same tensors.
        unsafe { Dispatch::graph_replay(self.device.as_dispatch(), &self.launches) }
            .map_err(|error| error.to_string())
    }
}

/// Where each parameter lies.
fn addresses(module: &impl Module) -> Result<Vec<u64>, String> {
    struct Weights(Vec<DispatchTensor>);

    impl ModuleVisitor for Weights {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(raw(param.val()));
        }
    }

    let mut weights = Weights(Vec::new());
    module.visit(&mut weights);
    let found = cfg_select! {
        feature = "cuda" => cuda::addresses(weights.0),
        _ => None,
    };
    found.ok_or_else(|| "it has no weights to read".to_owned())
}

fn is_cuda(device: &Device) -> bool {
    #[cfg(feature = "cuda")]
    if crate::cuda::card_of(device).is_some() {
        return true;
    }
    let _ = device;
    false
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::sync::mpsc;

    use burn::backend::DispatchTensor;

    use crate::autodiff::primitive;
    use crate::cube::{CubeTensor, element};
    use crate::cuda::queue::ask;
    use crate::fusion::{Fused, register};

    /// Waits for the launch queue, but not for the device.
    pub fn addresses(tensors: Vec<DispatchTensor>) -> Option<Vec<u64>> {
        let client = primitive::<Fused, _>(tensors.first()?.clone()).client.clone();
        let (sender, receiver) = mpsc::channel();
        register("addresses", tensors, Vec::new(), move |tensors| {
            let buffers = tensors.iter().map(|tensor| tensor.handle.clone().binding());
            let found = ask(&tensors[0], |turn| buffers.map(|it| turn.address(it)).collect());
            sender.send(found).expect("the caller waits for this");
            Vec::new()
        });
        client.sync(|| ());
        receiver.try_recv().ok()?
    }

    pub fn overwrite(to_and_from: [DispatchTensor; 2]) {
        register("overwrite", to_and_from.into(), Vec::new(), |tensors| {
            let [to, from] = [0, 1].map(|index| CubeTensor::binding(tensors[index].clone()));
            cubecl::std::tensor::copy_into(&tensors[0].client, from, to, element(&tensors[0]));
            Vec::new()
        });
    }
}
