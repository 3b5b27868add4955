//! Reads and writes transformers' folders: GPT-NeoX, Llama, Mistral, Qwen, Gemma, Phi-3 and GPT-2.
//!
//! [`HfModel`] opens a folder or a model on the hub, and [`Export`] writes a folder. Both hold one
//! [`Tensor`] at a time, under its path in [the list of parameters](neox_config::Model::parameters).
//!
//! ```no_run
//! use neox_hf::HfModel;
//!
//! let pythia = HfModel::from_hub("EleutherAI/pythia-14m", "main")?;
//! let table = pythia.weights()?.read("embed_in.weight")?;
//! assert_eq!(table.shape, [pythia.vocab(), pythia.model().hidden]);
//! # Ok::<(), neox_hf::Error>(())
//! ```

mod config;
mod error;
mod export;
mod families;
mod gguf;
mod import;
mod layout;
mod shards;
mod source;
mod tensor;
mod tensor_file;
mod tokenizer;
mod weights;

pub use error::{Error, Result};
pub use export::{AdapterExport, Export, check_exportable};
pub use gguf::{GgmlType, GgufExport, GgufSummary};
pub use import::HfModel;
pub use tensor::{Dtype, Tensor};
pub use tensor_file::{Safetensors, TensorInfo, write_safetensors};
pub use weights::Weights;

// Both file formats are little-endian, and their bytes are used as they are.
const _: () = assert!(cfg!(target_endian = "little"));
