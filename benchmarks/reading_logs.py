"""The time and memory of ``actprm inspect`` on JSONL of 100 MB and 1 GB.

python benchmarks/reading_logs.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def episode(number):
    """Twenty calls with their results, in about 16 kB."""
    messages = [{"role": "user", "content": f"Sort out order {number}."}]
    for turn in range(20):
        function = {"name": "look_up", "arguments": json.dumps({"order": number, "page": turn})}
        call = {"id": f"c{turn}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"c{turn}", "content": "The parcel has left. " * 27},
        ]
    return {"id": number, "reward": number % 2, "messages": messages}


def run(*arguments):
    """A command's output, its seconds and its peak memory in MB."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "torchrl_actprm", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return output, time.perf_counter() - start, usage.ru_maxrss / 1024


if __name__ == "__main__":
    print(f"idle: {run('--help')[2]:.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        for count in (6_500, 65_000):
            with (path := Path(folder, "logs.jsonl")).open("w") as file:
                file.writelines(json.dumps(episode(number)) + "\n" for number in range(count))
            output, seconds, memory = run("inspect", str(path), "--json")
            read, size = json.loads(output)["episodes"], path.stat().st_size / 1e6
            print(f"{read} episodes in {size:.0f} MB: {seconds:.1f} s, {memory:.0f} MB")
