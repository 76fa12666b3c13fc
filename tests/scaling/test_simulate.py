import json

from click.testing import CliRunner

from orlop.cli.simulate import simulate


def test_simulate_reports_what_the_settings_would_cost(tmp_path):
    (tmp_path / "pool.yaml").write_text("provider: ec2\ntypes: [{name: m, resources: {cpu: 4}, price: 36}]")
    (tmp_path / "trace.csv").write_text("arrive,cpus,lifetime,count\n0,2,1000,4\n")
    flags = [
        f"--scaling={tmp_path}/pool.yaml",
        f"--trace={tmp_path}/trace.csv",
        "--strategy=pack",
        "--boot-time=60",
    ]
    result = CliRunner().invoke(
        simulate, [*flags, "--json", f"--html={tmp_path}/report.html"], catch_exceptions=False
    )
    (outcome,) = json.loads(result.stdout)["outcomes"]
    assert (outcome["machines_bought"], outcome["waits"]["max_s"]) == (2, 65)
    assert round(outcome["cost"], 1) == 23.6  # Two machines, each for its boot, the work and its idle time.
