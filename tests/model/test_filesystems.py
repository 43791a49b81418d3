from agentuser.model.filesystems import why_no_drafts


def test_drafts_need_a_linux_that_has_id_mapped_mounts_for_their_filesystem():
    assert why_no_drafts("btrfs", "5.14.0-1-amd64") == (
        "drafts on btrfs need Linux 5.15, and this is 5.14.0-1-amd64"
    )
    assert why_no_drafts("tmpfs", "6.1.0") and why_no_drafts("overlay", "6.12.0")
    for kind, release in (("btrfs", "5.15.0"), ("btrfs", "6.1.0"), ("ext4", "5.12.0"), ("zfs", "6.8.0")):
        assert not why_no_drafts(kind, release)
