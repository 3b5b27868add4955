//! What Adam keeps for one tensor, and the names under which it is saved.

use burn::optim::{RecordState, StateSink, StateSource};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use lowbit_kernels::{AdamMoments, DynamicMap, Quantized, convert};

use crate::{Error, StateFormat};

const MASTER: &str = "master";
const UPDATES: &str = "updates";
const FLOAT: [&str; 2] = ["first", "second"];
const CODES: [&str; 2] = ["first_codes", "second_codes"];
const SCALES: [&str; 2] = ["first_scales", "second_scales"];
const MAPS: [DynamicMap; 2] = [DynamicMap::Signed, DynamicMap::Unsigned];

/// Adam's state for one tensor. All of it is flat: CUDA pads the rows of anything else.
#[derive(Clone, Debug)]
pub struct AdamState {
    pub(crate) updates: u64,
    pub(crate) master: Option<Tensor<1>>,
    pub(crate) moments: AdamMoments,
}

/// One flat tensor of an optimizer's state, still on its device.
#[derive(Clone, Debug)]
pub enum StateTensor {
    /// FP32 values.
    Values(Tensor<1>),
    /// 8-bit codes.
    Codes(Tensor<1, Int>),
}

impl StateTensor {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Values(tensor) => tensor.dtype(),
            Self::Codes(tensor) => tensor.dtype(),
        }
    }

    /// How many elements it has.
    pub fn num_elements(&self) -> usize {
        match self {
            Self::Values(tensor) => tensor.dims()[0],
            Self::Codes(tensor) => tensor.dims()[0],
        }
    }

    /// A copy on the host.
    pub fn to_data(&self) -> TensorData {
        match self {
            Self::Values(tensor) => tensor.to_data(),
            Self::Codes(tensor) => tensor.to_data(),
        }
    }
}

impl AdamState {
    /// Fresh state for a weight that starts at `value` and is computed with as `dtype`.
    pub(crate) fn new<const D: usize>(
        value: &Tensor<D>,
        dtype: DType,
        format: StateFormat,
    ) -> Self {
        let (len, device) = (value.shape().num_elements(), value.device().inner());
        let moments = match format {
            StateFormat::Float32 => {
                let [first, second] = [(); 2].map(|()| Tensor::zeros([len], (&device, DType::F32)));
                AdamMoments::Float { first, second }
            }
            StateFormat::Dynamic8 => {
                let [first, second] = MAPS.map(|map| Quantized::zeros(len, map, &device));
                AdamMoments::Blockwise { first, second }
            }
        };
        let master =
            (dtype != DType::F32).then(|| convert(value.clone(), DType::F32).reshape([len]));
        Self { updates: 0, master, moments }
    }

    /// How the moments are stored.
    pub fn format(&self) -> StateFormat {
        match self.moments {
            AdamMoments::Float { .. } => StateFormat::Float32,
            AdamMoments::Blockwise { .. } => StateFormat::Dynamic8,
        }
    }

    /// How many updates it has seen.
    pub fn updates(&self) -> u64 {
        self.updates
    }

    /// Its tensors by name: `master` if the weight is 16-bit, then either `first` and `second`,
    /// or `first_codes`, `first_scales`, `second_codes` and `second_scales`.
    pub fn tensors(&self) -> Vec<(&'static str, StateTensor)> {
        let values = |name, tensor: &Tensor<1>| (name, StateTensor::Values(tensor.clone()));
        let mut tensors: Vec<_> = self.master.iter().map(|master| values(MASTER, master)).collect();
        match &self.moments {
            AdamMoments::Float { first, second } => {
                tensors.extend([values(FLOAT[0], first), values(FLOAT[1], second)])
            }
            AdamMoments::Blockwise { first, second } => {
                for (i, moment) in [first, second].into_iter().enumerate() {
                    tensors.push((CODES[i], StateTensor::Codes(moment.codes.clone())));
                    tensors.push(values(SCALES[i], &moment.scales));
                }
            }
        }
        tensors
    }

    /// Whether an update can overwrite every tensor, with no copy.
    pub(crate) fn is_unshared(&self) -> bool {
        self.master.iter().all(Tensor::can_mut)
            && match &self.moments {
                AdamMoments::Float { first, second } => first.can_mut() && second.can_mut(),
                AdamMoments::Blockwise { first, second } => [first, second]
                    .iter()
                    .all(|moment| moment.codes.can_mut() && moment.scales.can_mut()),
            }
    }

    /// State of this one's size and format, with the tensors that `fetch` has under `path`.
    pub(crate) fn restored(
        self,
        path: &str,
        updates: u64,
        fetch: &mut impl FnMut(&str) -> Option<TensorData>,
    ) -> Result<Self, Error> {
        let (device, mut source) =
            (self.device(), StateSource::new([(UPDATES.to_owned(), updates.into())].into()));
        for (part, expected) in self.tensors() {
            let name = format!("{path}.{part}");
            let data = fetch(&name).ok_or_else(|| Error::state(&name, "is missing"))?;
            let (dtype, len) = (expected.dtype(), expected.num_elements());
            if data.dtype() != dtype || data.shape().as_slice() != [len] {
                let found = format!("{:?} {:?}", data.dtype(), data.shape().as_slice());
                return Err(Error::state(
                    name,
                    format!("is {found}, and should be {dtype:?} [{len}]"),
                ));
            }
            source.insert_tensor(part.to_owned(), data);
        }
        Ok(Self::read("", &mut source, &device).expect("every part was just put there"))
    }

    fn device(&self) -> Device {
        match &self.moments {
            AdamMoments::Float { first, .. } => first.device(),
            AdamMoments::Blockwise { first, .. } => first.scales.device(),
        }
    }

    fn read(prefix: &str, source: &mut StateSource, device: &Device) -> Option<Self> {
        // Without a type, Burn would convert to the device's default.
        let values = |data| Tensor::from_data(data, (device, DType::F32));
        let updates = source.take_scalar(prefix, UPDATES)?.try_into().ok()?;
        let mut take = |name| source.take_tensor(prefix, name);
        let master = take(MASTER).map(values);
        let moments = if let [Some(first), Some(second)] = FLOAT.map(&mut take) {
            AdamMoments::Float { first: values(first), second: values(second) }
        } else {
            let mut moment = |i: usize| {
                let codes = Tensor::from_data(take(CODES[i])?, (device, DType::U8));
                Some(Quantized { codes, scales: values(take(SCALES[i])?), map: MAPS[i] })
            };
            AdamMoments::Blockwise { first: moment(0)?, second: moment(1)? }
        };
        Some(Self { updates, master, moments })
    }

    pub(crate) fn into_device(self, device: &Device) -> Self {
        if self.device() == *device {
            return self;
        }
        let mut sink = StateSink::default();
        self.state_flatten("", &mut sink);
        let mut source = StateSource::new(sink.scalars.into_iter().collect());
        for (name, data) in sink.tensors {
            source.insert_tensor(name, data);
        }
        Self::read("", &mut source, device).expect("every part was just put there")
    }
}

impl RecordState for AdamState {
    fn state_flatten(&self, prefix: &str, out: &mut StateSink) {
        out.push_scalar(prefix, UPDATES, self.updates.into());
        for (name, tensor) in self.tensors() {
            out.push_tensor(prefix, name, tensor.to_data());
        }
    }

    /// Burn offers its default device here, which may be a GPU that is absent or not the model's.
    /// So the state waits on the host, and the first step moves it.
    fn state_unflatten(prefix: &str, source: &mut StateSource, _default: &Device) -> Option<Self> {
        Self::read(prefix, source, &Device::flex())
    }
}
