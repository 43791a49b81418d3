# Starts a session's dockerd. It runs as the agent, as root of the engine's user namespace and with mounts of
# its own. DATA is the folder for images, HERE this script's folder, and descriptor 3 the socket.
set -eu
exec >"$DATA/engine.log" 2>&1
umask 022

# Makes a folder of the host's root writable: a tmpfs that shows the same entries.
take_over() {
    cd "$1"
    mount -n -t tmpfs -o mode=755,size=64m engine "$1"
    for entry in *; do
        if [ -d "$entry" ]; then mkdir "$1/$entry"; else : >"$1/$entry"; fi
        mount -n --no-canonicalize --rbind "$entry" "$1/$entry"
    done
    cd /
}
take_over /run
take_over /sys
mkdir -p /sys/fs/cgroup

# What leaves the bridges goes to the gateway, as the agent's own connections do.
echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet
nft -f - <<RULES
table ip engine { chain prerouting {
    type nat hook prerouting priority -90
    ip daddr $OWN_ADDRESS udp dport 53 dnat to $RESOLVER
    fib daddr type local return
    fib daddr oif > 1 return
    meta l4proto { tcp, udp } dnat to $GATEWAY
}
}
RULES

# Docker 20 writes a key to /etc/docker unless it is given a place, and later versions refuse the setting.
case $(dockerd --version) in
*"version 20."*) echo '{"deprecated-key-path": "/run/engine-key.json"}' ;;
*) echo '{}' ;;
esac >/run/engine.json

LISTEN_PID=$$ LISTEN_FDS=1 PATH=$HERE:$PATH exec dockerd -H fd:// --config-file /run/engine.json \
    --data-root "$DATA" --userland-proxy=false --dns "$OWN_ADDRESS"
