import pytest

from agentuser.errors import Error
from agentuser.model import policy
from agentuser.service import policy_check

PROXY = "proxy = 'proxy.test:3128'\n"


@pytest.mark.parametrize(
    ("key", "wrong", "right", "beside"),
    [
        ("forbidden_hosts", "['10.*']", "['10.0.0.0/8']", ""),
        ("system_paths", "['/nix']", "['/nix', '/usr']", ""),
        ("checkpoint_size", "'2048'", "'2048M'", ""),
        ("checkpoint_file_size", "'100'", "'1M'", ""),
        ("checkpoint_store_size", "'10'", "'10G'", ""),
        ("proxy", "'https://user:s3cret@proxy.test'", "'http://user:s3cret@proxy.test'", ""),
        ("proxy", "'proxy.test:s3cret'", "'proxy.test:3128'", ""),
        ("no_proxy", "['10.*']", "['10.0.0.0/8, .corp.test', '::1']", PROXY),
        ("no_proxy", "['corp.test']", "[]", ""),
    ],
)
def test_a_value_that_no_session_could_follow_is_refused_by_name(key, wrong, right, beside):
    policy_check.check(policy.parse(f"{beside}{key} = {right}".encode(), "file"))
    with pytest.raises(Error, match=f"host policy: {key}: ") as refusal:
        policy_check.check(policy.parse(f"{beside}{key} = {wrong}".encode(), "file"))
    assert "s3cret" not in refusal.value.message + refusal.value.hint
