# An overlay that says where data, tokenizer and results are, in place of --data, --tokenizer
# and --out. Put in your own paths and name it after a model's config:
#
#   neox8 train configs/laptop.yml configs/data.yml
#
# Relative paths start at the working directory.

# A file of text or JSON Lines, or the common prefix of a .bin and an .idx.
data_path: data/corpus.jsonl

# HFTokenizer reads a tokenizer.json. The other types:
#   GPT2BPETokenizer    vocab_file and merge_file are GPT-2's vocab.json and merges.txt
#   HFGPT2Tokenizer     vocab_file is a hub name, such as EleutherAI/pythia-14m
#   CharLevelTokenizer  UTF-8 bytes; needs no file
tokenizer_type: HFTokenizer
vocab_file: data/tokenizer.json

# With one folder for both, the same command resumes the run. metrics.jsonl goes there too.
save: runs/corpus
load: runs/corpus
