"""The launcher behind --num_ps, with pods that only note how they were started."""

import json
from pathlib import Path

from densedemo.ps.cluster import local

NOTE = """
import json, os, sys
task = json.loads(os.environ["TF_CONFIG"])["task"]
with open(f"{task['type']}{task['index']}.json", "w") as file:
    json.dump([sys.orig_argv[1:], dict(os.environ)], file)
"""


def test_pods_get_one_new_secret_in_their_environment_and_only_loopback_addresses(here):
    secrets = []
    for _ in range(2):
        assert local.run(["-c", NOTE], {"ps": 2, "worker": 1, "chief": 1}, can_resume=False) == 0
        notes = [json.loads(path.read_text()) for path in Path().glob("*.json")]
        assert [arguments for arguments, _ in notes] == [["-c", NOTE]] * 4
        secrets += {env["DENSEDEMO_JOB_SECRET"] for _, env in notes}
        cluster = json.loads(notes[0][1]["TF_CONFIG"])["cluster"]
        addresses = {address for of_role in cluster.values() for address in of_role}
        assert [address.partition(":")[0] for address in addresses] == ["127.0.0.1"] * 4
    assert len(secrets) == len(set(secrets)) == 2 and len(secrets[0]) >= 32
