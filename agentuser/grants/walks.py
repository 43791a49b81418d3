"""The walks that bring one tree in line, and storing what they find. The caller holds the tree's lock."""

from agentuser.linux import opening
from agentuser.model import budget, guards, names
from agentuser.model.records import Guard
from agentuser.protect import repositories
from agentuser.protect.in_walk import WalkProtection
from agentuser.protect.protection import ProtectConfig, ProtectResult
from agentuser.running import control
from agentuser.store import agents, grants, reviews
from agentuser.tree import acl_index
from agentuser.tree.executor import Executor
from agentuser.tree.state import AclPlaces, WalkConfig, WalkResult
from agentuser.tree.survey import Focus
from agentuser.tree.walk import Walk


class TreeWalks:
    def __init__(self, config: WalkConfig, known_repositories: frozenset[str]) -> None:
        self._config, self._ctx = config, config.ctx
        self._protect = ProtectConfig(reviews.unfinished(config.ctx.store), known_repositories)
        self._noted = ProtectResult()

    def run(self) -> WalkResult:
        """One walk, and short ones after it for paths whose standing only the first could find out."""
        config, store = self._config, self._ctx.store
        result = self.once(config)
        before, named = config.classifier.named, repositories.named_paths(result.guards)
        if before != named:  # where git settings and symlinks point is known only once they have been read
            self._again(result, named ^ before, self._protect._replace(newly_named=frozenset(named - before)))
        if config.dry_run:
            return result
        classifier, running = config.classifier.with_named(named), config.parties.running
        if repositories.follow(store, config.former, result.repositories, lambda: classifier, running):
            every = self._protect.repositories.union(result.repositories.values())
            tracked = repositories.now_tracked(store, result.guards, every)
            self._again(result, tracked, self._protect._replace(repositories=every))
        return result

    def once(self, config: WalkConfig, protect: ProtectConfig | None = None) -> WalkResult:
        """The result's guards are complete: those that the walk did not look at again are carried over."""
        result = WalkResult(config)
        result.acl_places = AclPlaces(set(), set()) if acl_index.key(config) else None
        executor = Executor(config, result)
        Walk(executor, WalkProtection(executor, protect or self._protect, self._noted)).run()
        if config.focus:
            seen = {(guard.agent, guard.path) for guard in result.guards}

            def still_holds(guard: Guard) -> bool:
                if guard.kind in (guards.NAMED, guards.CROWDED):  # only a whole walk can tell
                    return guard.kind == guards.NAMED or not opening.is_gone(guard.path)
                looked_at = names.parent(guard.path) in result.examined or (guard.agent, guard.path) in seen
                return not looked_at and not opening.is_gone(guard.path)

            result.guard(filter(still_holds, config.known))
            result.trim()
        return result

    def _again(self, result: WalkResult, paths: set[str], protect: ProtectConfig) -> None:
        if paths:
            config = self._config._replace(
                classifier=self._config.classifier.with_named(repositories.named_paths(result.guards)),
                known=list(result.guards),
                focus=Focus(frozenset(map(names.parent, paths)), deep=frozenset(paths)),
            )
            result.add(self.once(config, protect))

    def enforce_limits(self, result: WalkResult) -> None:
        """End the sessions that have gone past a limit.

        A cover does not stop a process that is inside the folder, and the guards beneath it are about to go.
        """
        ctx, root = self._ctx, self._config.root
        too_deep = (
            f"more than {budget.MAX_DEPTH:,} levels deep, or with paths over {budget.MAX_PATH >> 10} KiB"
        )
        if result.skipped["too_deep"] and self._config.subject:
            ctx.notice_once(f"folders in {root} that are {too_deep}, stay closed")
        for agent in result.too_deep:
            control.halt(ctx, agent, f"it made folders in {root} that are {too_deep}")
        for guard in result.guards.difference(self._config.known):
            if guard.kind == guards.CROWDED:
                reason = f"{budget.shorten(guard.path)} is closed: {guards.WHY_CLOSED[guard.kind]}"
                ctx.notice_once(reason, "move some of them out of the grant, then run `agentuser sync`")
                holder = agents.by_uid(ctx.store, guard.agent)
                if holder and guard.agent in self._config.parties.running:
                    control.stop(ctx, holder, reason)

    def save(self, result: WalkResult) -> None:
        """Call it inside a transaction."""
        store, old = self._ctx.store, set(self._config.known)
        grants.delete_guards(store, old - result.guards)
        grants.add_guards(store, result.guards - old)
        repositories.save_versions(self._config, result, self._noted)
        reviews.add(store, result.findings)
        acl_index.save(self._config, result)
        for stuck in self._noted.stuck:
            self._ctx.notice_once(*stuck.explained)
