#!/bin/sh
# Leaves in each git repository at or below $1 only what its HEAD can reach. It runs in a sandbox,
# on the image's own git. Each repository gets a new object store and new refs, so that nothing
# depends on knowing every place where git keeps a commit alive.
set -eu

fail() {
    echo "$*" >&2
    exit 1
}

for program in git awk find; do
    command -v "$program" >/dev/null || fail "the image has no $program; install it"
done
git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor= "$@"; }

# A subshell. An explicit GIT_DIR also lets root work in another user's repository.
scrub() (
    cd "$1"
    export GIT_DIR="$PWD/$2" GIT_NO_REPLACE_OBJECTS=1 GIT_GRAFT_FILE=/dev/null/none
    GIT_DIR=$(cd "$(git rev-parse --git-dir)" && pwd -P)
    [ ! -e "$GIT_DIR/commondir" ] || fail "$1 is a linked work tree; name the repository that it belongs to"
    owner=$(stat -c %u:%g "$GIT_DIR")
    new=$(mktemp -d "$GIT_DIR/scrub.XXXXXX")
    mkdir -p "$new/objects/pack" "$new/objects/info" "$new/refs/heads" "$new/refs/tags" "$new/info"

    head=$(git rev-parse --quiet --verify 'HEAD^{commit}') || head=
    if branch=$(git symbolic-ref --quiet HEAD); then echo "ref: $branch"; else echo "$head"; fi >"$new/HEAD"
    if [ -n "$head" ]; then
        echo "$head" | git pack-objects --quiet --revs --delta-base-offset "$new/objects/pack/pack" >/dev/null
        git rev-list "$head" >"$scratch/commits"
        # A tag's own object is not reachable, so an annotated tag becomes a plain one.
        git show-ref --dereference >"$scratch/refs" || true
        awk 'NR == FNR { kept[$1]; next }
             $1 in kept && $2 !~ /^refs\/(replace|original|bisect|stash)/ { sub(/\^[{][}]$/, "", $2); print }' \
            "$scratch/commits" "$scratch/refs" >"$new/packed-refs"
        if [ -f "$GIT_DIR/shallow" ]; then
            awk 'NR == FNR { kept[$1]; next } $1 in kept' "$scratch/commits" "$GIT_DIR/shallow" >"$new/shallow"
        fi
    fi
    for kept in config description hooks modules info/exclude info/attributes info/sparse-checkout; do
        if [ -e "$GIT_DIR/$kept" ]; then mv "$GIT_DIR/$kept" "$new/$kept"; fi
    done
    find "$GIT_DIR" -mindepth 1 -maxdepth 1 ! -name "${new##*/}" -exec rm -rf {} +
    mv "$new"/* "$GIT_DIR"
    rmdir "$new"
    command git config --file "$GIT_DIR/config" --unset extensions.refstorage || true

    # The old index may name blobs that were only staged. The work tree stays as it is.
    if [ -n "$head" ] && [ "$2" = .git ]; then
        git read-tree "$head"
        git update-index -q --refresh >/dev/null || true
    fi
    chown -Rh "$owner" "$GIT_DIR"
    echo "$GIT_DIR" >>"$scratch/scrubbed"
)

unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_ALTERNATE_OBJECT_DIRECTORIES
[ -d "$1" ] || fail "there is no directory $1"
cd -P "$1"
scratch=$(mktemp -d "${TMPDIR:-/tmp}/scrub.XXXXXX" 2>/dev/null || mktemp -d /dev/shm/scrub.XXXXXX)

if [ -e .git ]; then
    find "$PWD" -name .git -prune -print >"$scratch/found"
    while IFS= read -r found; do scrub "${found%.git}" .git </dev/null; done <"$scratch/found"
elif [ -f HEAD ] && [ -d objects ]; then
    scrub . .
else
    fail "$1 is not the top of a git repository"
fi

# What is left of submodules that are not checked out has no HEAD that counts.
while IFS= read -r repository; do
    if [ -d "$repository/modules" ]; then find "$repository/modules" -type d -name objects -prune -print; fi
done <"$scratch/scrubbed" >"$scratch/stores"
while IFS= read -r store; do
    if [ -f "${store%/objects}/HEAD" ] && ! grep -qxF "${store%/objects}" "$scratch/scrubbed"; then rm -rf "${store%/objects}"; fi
done <"$scratch/stores"
rm -r "$scratch"
