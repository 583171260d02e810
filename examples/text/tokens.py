"""Writes the vocabulary that generate.c reads, and prints the ids of a prompt.

usage: python tokens.py tokenizer.json VOCABULARY PROMPT
"""

import sys
from pathlib import Path

from tokenizers import Tokenizer

path, vocabulary, prompt = sys.argv[1:]
tokenizer = Tokenizer.from_file(path)
words = (tokenizer.decode([n]).replace("\0", "") for n in range(tokenizer.get_vocab_size()))
Path(vocabulary).write_bytes("".join(f"{word}\0" for word in words).encode())
print(*tokenizer.encode(prompt).ids)
