"""Wall-clock time of a new process, with warm caches: the best of three runs after a warm-up.

Both sides run in a plain install. The development extras bring JAX, which ArviZ would then import.
"""

import subprocess
import tempfile
import time

import bayes_gpua as bg
from harness import BENCHMARK_DIRECTORY, ONE_THREAD, SWISSMETRO, get_interpreter, run_cases

PYTHON = get_interpreter("plain")
GPUA_SCRIPT = """
import bayes_gpua as bg, pandas as pd
data = bg.ChoiceData.from_long(pd.read_csv({file!r}), task="task", {roles})
model = bg.GPUA({formula!r}, features=bg.Linear(), eta=0.1, xi={xi}, c=1)
print(model.fit(data, seed=1, progress=False).summary())
"""
PYMC_SCRIPT = """
import arviz as az, pandas as pd, plain_pymc
model = plain_pymc.compile_model(*plain_pymc.prepare_{name}(pd.read_csv({file!r})))
print(az.summary(plain_pymc.sample_posterior(model)))
"""


def time_command(label, *command):
    times = []
    for _ in range(4):
        start = time.perf_counter()
        subprocess.run(
            command, check=True, capture_output=True, cwd=BENCHMARK_DIRECTORY, env=ONE_THREAD
        )
        times.append(time.perf_counter() - start)
    print(f"  {label:<44} {min(times[1:]):6.2f} s", flush=True)
    return min(times[1:])


def compare_with_pymc(name, data, **settings):
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        data.frame.rename(columns={data.roles.task: "task"}).to_csv(file.name, index=False)
        gpua_seconds = time_command(
            "bayes-gpua", PYTHON, "-c", GPUA_SCRIPT.format(file=file.name, **settings)
        )
        pymc_seconds = time_command(
            "plain PyMC", PYTHON, "-c", PYMC_SCRIPT.format(file=file.name, name=name)
        )
    print(f"  {pymc_seconds / gpua_seconds:.1f}× shorter")


def time_swissmetro():
    data, roles = bg.datasets.swissmetro(persons=False), 'option="mode", choice="choice"'
    compare_with_pymc("swissmetro", data, roles=roles, formula=SWISSMETRO, xi=0.1)


def time_pc():
    roles = 'option="option", count="count"'
    compare_with_pymc("pc", bg.datasets.pc(), roles=roles, formula="cpu + memory", xi=1)


def time_startup():
    command = PYTHON.with_name("bayes-gpua")
    time_command("import bayes_gpua", PYTHON, "-c", "import bayes_gpua")
    time_command("bayes-gpua --help", command, "--help")
    time_command("bayes-gpua demo", command, "demo")


if __name__ == "__main__":
    run_cases(time_swissmetro, time_pc, time_startup)
