//! GPT-NeoX YAML as one checked, typed description of a run
