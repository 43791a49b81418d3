-- A state file of format 1, with every expiry moved to 2100. Never edit it: later formats must open it.
PRAGMA application_id=1634170227;
PRAGMA user_version=1;
PRAGMA journal_mode=wal;
BEGIN TRANSACTION;
CREATE TABLE agents (
    uid INTEGER PRIMARY KEY REFERENCES uids,
    owner INTEGER NOT NULL,
    name TEXT NOT NULL,
    user TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL,
    created REAL NOT NULL,
    ttl INTEGER,
    expires REAL,
    throwaway INTEGER NOT NULL,
    profiles TEXT NOT NULL,
    UNIQUE (owner, name)
);
INSERT INTO "agents" VALUES(1879048192,20000,'worker','au-alice-worker','live',1.79817166511037421225e+09,NULL,NULL,0,'');
INSERT INTO "agents" VALUES(1879048194,20000,'helper','au-alice-helper','live',1.79817166613381719583e+09,2592000,4102444800.0,0,'');
CREATE TABLE audit (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time REAL NOT NULL,
    actor TEXT NOT NULL,
    owner INTEGER NOT NULL,
    agent TEXT NOT NULL,
    action TEXT NOT NULL,
    detail TEXT NOT NULL,
    result TEXT NOT NULL
);
INSERT INTO "audit" VALUES(1,1.79817166509565711015e+09,'alice',20000,'worker','create','{}','ok');
INSERT INTO "audit" VALUES(2,1.79817166611542582506e+09,'alice',20000,'helper','create','{"ttl": 2592000}','ok');
INSERT INTO "audit" VALUES(3,1.79817166695298457151e+09,'alice',20000,'worker','grant','{"path": "/home/alice/proj", "rights": "rwx", "unprotect": [".envrc"]}','ok');
INSERT INTO "audit" VALUES(4,1.79817166766412520409e+09,'alice',20000,'worker','deny','{"path": "/home/alice/proj/docs"}','ok');
INSERT INTO "audit" VALUES(5,1.79817166828354501727e+09,'alice',20000,'helper','grant','{"path": "/home/alice/proj/../data", "rights": "r", "ttl": 604800, "sensitive": true}','ok');
INSERT INTO "audit" VALUES(6,1.79817166891243505476e+09,'alice',20000,'worker','net.allow','{"host": "example.test"}','ok');
INSERT INTO "audit" VALUES(7,1.79817166957075262071e+09,'alice',20000,'worker','net.allow','{"host": "db.example.test:5432", "ttl": 3600, "local": true}','ok');
INSERT INTO "audit" VALUES(8,1.79817167014722132682e+09,'alice',20000,'worker','net.publish','{"port": 3000}','ok');
INSERT INTO "audit" VALUES(9,1.7981716708052098751e+09,'alice',20000,'','secret.add','{"name": "api", "hosts": ["api.example.test"], "variable": "API_KEY", "header": "bearer", "issuer": "fixed"}','ok');
INSERT INTO "audit" VALUES(10,1.79817167138371276861e+09,'alice',20000,'','secret.add','{"name": "cli", "hosts": ["cli.example.test"], "header": "bearer", "issuer": "command", "settings": {"command": "/usr/bin/echo not-a-real-credential"}}','ok');
INSERT INTO "audit" VALUES(11,1.79817167208854532247e+09,'alice',20000,'worker','token.issue','{"secret": "api", "ttl": 3600, "allow": ["GET /v1/*"]}','ok');
INSERT INTO "audit" VALUES(12,1.79817167272073602677e+09,'alice',20000,'worker','token.issue','{"secret": "cli", "reveal": true}','ok');
INSERT INTO "audit" VALUES(13,1.79817167340638852119e+09,'alice',20000,'worker','run','{"session": 1, "command": "sh"}','ok');
INSERT INTO "audit" VALUES(14,1.79817167411689853668e+09,'alice',20000,'worker','exit','{"session": 1}','exit 0');
CREATE TABLE baselines (
    owner INTEGER NOT NULL,
    inode INTEGER NOT NULL,
    is_default INTEGER NOT NULL,
    written BLOB NOT NULL,
    identity TEXT NOT NULL,
    baseline BLOB NOT NULL,
    PRIMARY KEY (owner, inode, is_default, written)
) WITHOUT ROWID;
INSERT INTO "baselines" VALUES(20000,2203761,0,X'0200000001000600FFFFFFFF0200040001000000020006000000007004000400FFFFFFFF10000600FFFFFFFF20000400FFFFFFFF','2203761:1798171664107741717',X'0200000001000600FFFFFFFF020006000100000004000400FFFFFFFF10000400FFFFFFFF20000400FFFFFFFF');
CREATE TABLE credentials (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    owner INTEGER NOT NULL,
    secret INTEGER REFERENCES secrets ON DELETE SET NULL,
    token INTEGER REFERENCES tokens ON DELETE SET NULL,
    issuer TEXT NOT NULL,
    settings TEXT NOT NULL,
    value TEXT NOT NULL,
    renew REAL NOT NULL,
    expires REAL NOT NULL,
    revoke_after REAL NOT NULL DEFAULT 0
);
INSERT INTO "credentials" VALUES(1,20000,2,NULL,'command','{"command": "/usr/bin/echo not-a-real-credential"}','not-a-real-credential',4102444800.0,4102444800.0,0.0);
CREATE TABLE exposed_paths (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    path TEXT NOT NULL,
    writable INTEGER NOT NULL,
    sensitive INTEGER NOT NULL,
    since REAL NOT NULL,
    PRIMARY KEY (agent, path)
) WITHOUT ROWID;
INSERT INTO "exposed_paths" VALUES(1879048192,'/home/alice/proj',1,0,1.79817167342351555826e+09);
CREATE TABLE exposed_secrets (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    name TEXT NOT NULL,
    since REAL NOT NULL,
    PRIMARY KEY (agent, name)
) WITHOUT ROWID;
INSERT INTO "exposed_secrets" VALUES(1879048192,'cli',1.79817167399435257914e+09);
CREATE TABLE findings (
    review INTEGER NOT NULL REFERENCES reviews ON DELETE CASCADE,
    path TEXT NOT NULL,
    kind TEXT NOT NULL,
    detail TEXT NOT NULL,
    PRIMARY KEY (review, path, kind)
) WITHOUT ROWID;
INSERT INTO "findings" VALUES(1,'/home/alice/proj/Makefile','build','');
CREATE TABLE grants (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    session INTEGER,
    path TEXT NOT NULL,
    rights INTEGER NOT NULL,
    identity TEXT NOT NULL,
    state TEXT NOT NULL,
    ttl INTEGER,
    expires REAL,
    umask INTEGER NOT NULL,
    private_tree INTEGER NOT NULL,
    include_private INTEGER NOT NULL,
    unprotect TEXT NOT NULL,
    traverse INTEGER NOT NULL,
    sensitive INTEGER NOT NULL,
    scanned REAL NOT NULL,
    checked REAL NOT NULL
);
INSERT INTO "grants" VALUES(1,1879048192,NULL,'/home/alice/proj',7,'2203713:1798171664103741717','live',NULL,NULL,18,0,0,'.envrc',0,0,1.79817167418580985075e+09,1.79817166773558378221e+09);
INSERT INTO "grants" VALUES(2,1879048192,NULL,'/home/alice/proj/docs',0,'','live',NULL,NULL,18,0,0,'',0,0,1.79817167418580985075e+09,1.79817166773558378221e+09);
INSERT INTO "grants" VALUES(3,1879048194,NULL,'/home/alice/data',4,'2206011:1798171664263741721','live',604800,4102444800.0,18,0,0,'',0,1,1.79817166833671140675e+09,1.79817166833671140675e+09);
CREATE TABLE guards (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    path TEXT NOT NULL,
    kind TEXT NOT NULL,
    identity TEXT NOT NULL,
    PRIMARY KEY (agent, path, kind)
) WITHOUT ROWID;
INSERT INTO "guards" VALUES(1879048192,'/home/alice/proj/.env','secret','2206003:1798171664251741721');
INSERT INTO "guards" VALUES(1879048192,'/home/alice/proj/.git/config','protected','2205988:1798171664119741717');
INSERT INTO "guards" VALUES(1879048192,'/home/alice/proj/.git/hooks','protected','2203809:1798171664113345761');
INSERT INTO "guards" VALUES(1879048192,'/home/alice/proj/Makefile','build','');
INSERT INTO "guards" VALUES(1879048192,'/home/alice/proj/docs','inner','2206010:1798171664263741721');
CREATE TABLE net_grants (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    session INTEGER REFERENCES sessions ON DELETE CASCADE,
    host TEXT NOT NULL,
    port INTEGER NOT NULL,
    local INTEGER NOT NULL,
    ttl INTEGER,
    expires REAL
);
INSERT INTO "net_grants" VALUES(1879048192,NULL,'example.test',0,0,NULL,NULL);
INSERT INTO "net_grants" VALUES(1879048192,NULL,'db.example.test',5432,1,3600,4102444800.0);
CREATE TABLE originals (
    owner INTEGER NOT NULL,
    folder TEXT NOT NULL,
    name TEXT NOT NULL,
    gid INTEGER NOT NULL,
    acl BLOB NOT NULL,
    PRIMARY KEY (owner, folder, name)
) WITHOUT ROWID;
INSERT INTO "originals" VALUES(20000,'/home/alice/proj','README.md',20000,X'0200000001000600FFFFFFFF04000600FFFFFFFF20000400FFFFFFFF');
INSERT INTO "originals" VALUES(20000,'/home/alice/proj/src','main.py',20000,X'0200000001000600FFFFFFFF020006000100000004000400FFFFFFFF10000400FFFFFFFF20000400FFFFFFFF');
CREATE TABLE outlets (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    outlet TEXT NOT NULL,
    sent INTEGER NOT NULL,
    PRIMARY KEY (agent, outlet)
) WITHOUT ROWID;
INSERT INTO "outlets" VALUES(1879048192,'host db.example.test:5432',0);
INSERT INTO "outlets" VALUES(1879048192,'host example.test',0);
INSERT INTO "outlets" VALUES(1879048192,'port 3000',0);
INSERT INTO "outlets" VALUES(1879048192,'token api',0);
INSERT INTO "outlets" VALUES(1879048192,'token cli',0);
CREATE TABLE published (
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    session INTEGER REFERENCES sessions ON DELETE CASCADE,
    port INTEGER NOT NULL
);
INSERT INTO "published" VALUES(1879048192,NULL,3000);
CREATE TABLE reviews (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    owner INTEGER NOT NULL,
    agent INTEGER NOT NULL UNIQUE,
    name TEXT NOT NULL,
    started REAL NOT NULL,
    ended REAL,
    roots TEXT NOT NULL
);
INSERT INTO "reviews" VALUES(1,20000,1879048192,'worker',1.79817167340374207493e+09,1.79817167418709063534e+09,'["/home/alice/proj"]');
CREATE TABLE secrets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    owner INTEGER NOT NULL,
    session INTEGER REFERENCES sessions ON DELETE CASCADE,
    name TEXT NOT NULL,
    hosts TEXT NOT NULL,
    local INTEGER NOT NULL,
    env TEXT NOT NULL,
    header TEXT NOT NULL,
    username TEXT NOT NULL,
    issuer TEXT NOT NULL,
    settings TEXT NOT NULL,
    value TEXT NOT NULL,
    rotated TEXT NOT NULL
);
INSERT INTO "secrets" VALUES(1,20000,NULL,'api','api.example.test',0,'API_KEY','bearer','','fixed','{}','not-a-real-secret','');
INSERT INTO "secrets" VALUES(2,20000,NULL,'cli','cli.example.test',0,'','bearer','','command','{"command": "/usr/bin/echo not-a-real-credential"}','','');
CREATE TABLE sessions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    pid INTEGER NOT NULL,
    started REAL NOT NULL,
    ended REAL,
    command TEXT NOT NULL,
    bare INTEGER NOT NULL,
    nested INTEGER NOT NULL
);
CREATE TABLE tokens (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    agent INTEGER NOT NULL REFERENCES agents ON DELETE CASCADE,
    session INTEGER REFERENCES sessions ON DELETE CASCADE,
    secret INTEGER NOT NULL REFERENCES secrets ON DELETE CASCADE,
    value TEXT NOT NULL,
    allow TEXT NOT NULL,
    reveal INTEGER NOT NULL,
    ttl INTEGER NOT NULL,
    expires REAL
);
INSERT INTO "tokens" VALUES(1,1879048192,NULL,1,'agentuser_6b79896a0fee0b7916760f7085f3ad6e17345bb6','GET /v1/*',0,3600,4102444800.0);
INSERT INTO "tokens" VALUES(2,1879048192,NULL,2,'agentuser_b0306145acc2156a8f446bb0b28b315052b2fc31','',1,900,4102444800.0);
CREATE TABLE traffic (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time REAL NOT NULL,
    owner INTEGER NOT NULL,
    agent TEXT NOT NULL,
    action TEXT NOT NULL,
    host TEXT NOT NULL,
    port INTEGER NOT NULL,
    detail TEXT NOT NULL,
    result TEXT NOT NULL,
    denied INTEGER NOT NULL,
    sent INTEGER NOT NULL,
    received INTEGER NOT NULL,
    count INTEGER NOT NULL
);
INSERT INTO "traffic" VALUES(1,1.79817167410997176164e+09,20000,'worker','lookup','denied.test',0,'','not granted',1,0,0,1);
CREATE TABLE uids (uid INTEGER PRIMARY KEY, owner INTEGER NOT NULL);
INSERT INTO "uids" VALUES(1879048192,20000);
INSERT INTO "uids" VALUES(1879048194,20000);
CREATE INDEX grants_by_agent ON grants (agent);
CREATE INDEX audit_by_owner ON audit (owner, id);
CREATE INDEX net_grants_by_agent ON net_grants (agent);
CREATE INDEX traffic_by_owner ON traffic (owner, denied, id);
CREATE UNIQUE INDEX secrets_by_name ON secrets (owner, name, coalesce(session, 0));
CREATE UNIQUE INDEX tokens_by_agent ON tokens (agent, secret, coalesce(session, 0));
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('audit',14);
INSERT INTO "sqlite_sequence" VALUES('grants',3);
INSERT INTO "sqlite_sequence" VALUES('secrets',2);
INSERT INTO "sqlite_sequence" VALUES('tokens',2);
INSERT INTO "sqlite_sequence" VALUES('credentials',1);
INSERT INTO "sqlite_sequence" VALUES('sessions',1);
INSERT INTO "sqlite_sequence" VALUES('reviews',1);
INSERT INTO "sqlite_sequence" VALUES('traffic',1);
COMMIT;
