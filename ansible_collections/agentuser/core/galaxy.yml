---
namespace: agentuser
name: core
version: 0.2.0
description: Run each AI agent as its own Unix user, with only the paths, hosts and tokens you grant.
readme: README.md
authors:
  - The agentuser project
license:
  - MIT
tags:
  - linux
  - security
