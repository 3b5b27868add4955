use neox_data::{Hub, Tokenizer};

/// Loads, or downloads, the tokenizer that a config or a flag names.
pub fn open_tokenizer(source: &neox_config::Tokenizer) -> Result<Tokenizer, neox_data::Error> {
    match source {
        neox_config::Tokenizer::Gpt2 { vocab, merges } => Tokenizer::from_gpt2_files(vocab, merges),
        neox_config::Tokenizer::Json(path) => Tokenizer::from_json_file(path),
        neox_config::Tokenizer::Hub(name) => Tokenizer::from_hub(&Hub::from_env()?, name),
        neox_config::Tokenizer::Bytes => Ok(Tokenizer::bytes()),
    }
}
