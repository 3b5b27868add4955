//! GPT-NeoX's tokenizers, .bin/.idx files and sample order
