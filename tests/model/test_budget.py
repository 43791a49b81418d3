from agentuser.model import budget, guards
from agentuser.model.records import Guard


def secrets(paths, kind=guards.SECRET):
    return {Guard(1, path, kind, "") for path in paths}


def is_guarded(path, kept):
    return any(
        g.path == path or (g.kind == guards.CROWDED and f"{path}/".startswith(f"{g.path}/")) for g in kept
    )


def test_a_real_project_keeps_every_guard():
    found = secrets(f"/p/packages/{number}/.env" for number in range(budget.MAX_GUARDS))
    assert budget.trim(found, "/p", ["/p"]) == found


def test_past_the_limit_the_crowded_folder_is_closed_with_the_grants_in_it():
    found = secrets(["/p/.env", *(f"/p/data/keys/{number}/.env" for number in range(budget.MAX_GUARDS))])
    kept = budget.trim(found, "/p", ["/p", "/p/data/keys/7"])
    assert kept == secrets(["/p/.env"]) | secrets(["/p/data/keys", "/p/data/keys/7"], guards.CROWDED)
    assert budget.trim(kept | found, "/p", ["/p", "/p/data/keys/7"]) == kept


def test_every_owner_only_file_is_covered_or_else_its_folder_is():
    some, many = (secrets((f"/p/mail/{n}" for n in range(count)), guards.PRIVATE) for count in (2500, 6000))
    assert budget.trim(some, "/p", ["/p"]) == some
    assert budget.trim(many, "/p", ["/p"]) == secrets(["/p/mail"], guards.CROWDED)


def test_no_shape_leaves_a_secret_open_or_too_many_guards():
    shapes = (
        [f"/p/{number}.pem" for number in range(6000)],
        [f"/p/{number % 30}/{number}.pem" for number in range(6000)],
        ["/p" + "/d" * level + "/.env" for level in range(1000)],
    )
    for paths in shapes:
        kept = budget.trim(secrets(paths), "/p", ["/p"])
        assert sum(budget.weight(guard.path) for guard in kept) <= budget.MAX_GUARDS + 100
        assert all(is_guarded(path, kept) for path in paths[::97])


def test_what_is_only_remembered_is_cut_off():
    kept = budget.trim(secrets((f"/p/{n}/Makefile" for n in range(6000)), guards.BUILD), "/p", ["/p"])
    assert len(kept) == budget.MAX_GUARDS and {guard.kind for guard in kept} == {guards.BUILD}
