"""Write three small corpora of raw JSONL for pretrain.py, from the text of Python's own standard library.

    python examples/sample_corpora.py corpora

Their documents differ in length by a factor of a hundred and more, as those of real corpora do.
"""

import argparse
import ast
import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics


def texts(modules):
    sources = [
        path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[:modules]
    ]
    functions = [node for source in sources for node in ast.walk(ast.parse(source)) if type(node) is ast.FunctionDef]
    return {
        "code": [source[:12_000] for source in sources],
        "manual": [text for topic in topics.values() for text in topic.split("\n\n\n")],
        "notes": [text.splitlines()[0] for node in functions if (text := ast.get_docstring(node))],
    }


def write(folder, modules=150, shards=4):
    for name, documents in texts(modules).items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for shard in range(shards):
            lines = [json.dumps({"text": text}) + "\n" for text in documents[shard::shards]]
            Path(folder, name, f"{shard:03}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="where the corpora go")
    write(parser.parse_args().folder)
