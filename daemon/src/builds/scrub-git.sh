#!/bin/sh
# Leaves in each git repository at or below $1 only what its HEAD can reach. It runs in a sandbox,
# on the image's own git. Each repository gets a new object store and new refs, so that nothing
# depends on knowing every place where git keeps a commit alive.
#
# Repositories may borrow from each other, so all the new ones are made before any old one goes.
set -eu

readonly NEW=scrubbed.new

fail() {
    echo "$*" >&2
    exit 1
}

for program in git awk find; do
    command -v "$program" >/dev/null || fail "the image has no $program; install it"
done
git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor= -c core.quotePath=off "$@"; }

# The real directory of the repository at $1, which may be a file that points to it.
# Naming it outright also lets root work in another user's repository.
locate() (
    directory=$(GIT_DIR=$1 git rev-parse --git-dir 2>/dev/null) || exit
    cd -P "$directory" && pwd
)

is_listed() { grep -qxF "$1" "$scratch/repositories"; }

# list WORK_TREE DIRECTORY, with an empty work tree for a bare repository.
list() {
    if is_listed "$2"; then return; fi
    printf '%s\n' "$2" >>"$scratch/repositories"
    printf '%s\n' "$1" "$2" >>"$scratch/pairs"
}

# Lists the repositories. One that is bare and under version control is a test's data, and stays.
survey() {
    if [ -e .git ]; then set -- "$PWD" "$PWD/.git"; else set -- '' "$PWD"; fi
    top=$(locate "$2") || fail "$PWD is not the top of a git repository"
    list "$1" "$top"
    [ -n "$1" ] || return 0
    find "$PWD" -name .git -prune -print -o -type d -name objects -print >"$scratch/found"
    while IFS= read -r found; do
        case $found in
        */.git) if directory=$(locate "$found"); then list "${found%/.git}" "$directory"; fi ;;
        *)
            directory=$(locate "${found%/objects}") || continue
            GIT_DIR=$top git ls-files --error-unmatch "$directory/HEAD" >/dev/null 2>&1 || list '' "$directory"
            ;;
        esac
    done <"$scratch/found"
}

# Fails if later commits would stay within reach by a way that leads out of the repository.
check() {
    [ ! -e "$GIT_DIR/commondir" ] || fail "$work_tree is a linked work tree; remove it, or name its repository"
    [ ! -L "$GIT_DIR/objects" ] || fail "$GIT_DIR/objects is a symlink; replace it with what it leads to"
    for record in "$GIT_DIR"/worktrees/*/gitdir; do
        if [ -f "$record" ] && [ -e "$(cat "$record")" ]; then
            fail "$(dirname "$(cat "$record")") is another work tree of $GIT_DIR; remove it"
        fi
    done
    git count-objects -v | sed -n 's/^alternate: //p' | while IFS= read -r store; do
        is_listed "${store%/objects}" || fail "$GIT_DIR borrows objects from $store; repack it, and remove that"
    done
    [ -n "$work_tree" ] && [ -n "$head" ] || return 0
    git ls-tree -r "$head" | sed -n 's/^160000 commit //p' | while read -r recorded path; do
        actual=$(GIT_DIR=$work_tree/$path/.git git rev-parse HEAD 2>/dev/null) || continue
        [ "$actual" = "$recorded" ] || fail "submodule $path is not at the commit that HEAD records; update it"
    done
}

prepare() {
    head=$(git rev-parse --quiet --verify HEAD) || head=
    check
    new=$GIT_DIR/$NEW
    mkdir "$new"
    mkdir -p "$new/objects/pack" "$new/objects/info" "$new/refs/heads" "$new/refs/tags" "$new/info"
    if branch=$(git symbolic-ref --quiet HEAD); then echo "ref: $branch"; else echo "$head"; fi >"$new/HEAD"
    [ -n "$head" ] || return 0

    git rev-list "$head" >"$new/commits"
    partial=$(find "$GIT_DIR/objects" -name '*.promisor' | head -n 1)
    pack=$(echo "$head" |
        git pack-objects --quiet --revs --delta-base-offset ${partial:+--missing=allow-promisor} "$new/objects/pack/pack")
    [ -z "$partial" ] || for name in $pack; do : >"$new/objects/pack/pack-$name.promisor"; done
    if [ -f "$GIT_DIR/shallow" ]; then among_commits <"$GIT_DIR/shallow" >"$new/shallow"; fi

    # A tag's own object is not reachable, so an annotated tag becomes a plain one.
    { git show-ref --dereference || true; } | among_commits |
        awk '$2 !~ /^refs\/(replace|original|bisect|stash)/ { sub(/\^[{][}]$/, "", $2); print }' >"$new/packed-refs"
    git for-each-ref --format='%(objectname) %(refname) %(symref)' | among_commits | while read -r _ name target; do
        if [ -n "$target" ]; then mkdir -p "$new/${name%/*}" && echo "ref: $target" >"$new/$name"; fi
    done
    rm "$new/commits"

    # The old index may name blobs that were only staged. It also says what a sparse checkout leaves out.
    [ -n "$work_tree" ] || return 0
    if [ -f "$GIT_DIR/index" ]; then cp -p "$GIT_DIR/index" "$new/index"; fi
    GIT_INDEX_FILE=$new/index git read-tree --reset "$head"
    GIT_INDEX_FILE=$new/index git update-index --no-split-index --clear-resolve-undo -q --refresh >/dev/null || true
}

among_commits() { awk 'NR == FNR { kept[$1]; next } $1 in kept' "$new/commits" -; }

replace() {
    owner=$(stat -c %u:%g "$GIT_DIR")
    for kept in config config.worktree description hooks modules info/exclude info/attributes info/sparse-checkout; do
        if [ -e "$GIT_DIR/$kept" ]; then mv "$GIT_DIR/$kept" "$GIT_DIR/$NEW/$kept"; fi
    done
    find "$GIT_DIR" -mindepth 1 -maxdepth 1 ! -name "$NEW" -exec rm -rf {} +
    mv "$GIT_DIR/$NEW"/* "$GIT_DIR"
    rmdir "$GIT_DIR/$NEW"
    git config --file "$GIT_DIR/config" --unset extensions.refstorage || true
    chown -Rh "$owner" "$GIT_DIR"
}

# What is left of submodules that are not checked out has no HEAD that counts.
drop_unused_modules() {
    [ -d "$GIT_DIR/modules" ] || return 0
    find "$GIT_DIR/modules" -type d -name objects -prune -print >"$scratch/stores"
    while IFS= read -r store; do
        if [ -f "${store%/objects}/HEAD" ] && ! is_listed "${store%/objects}"; then rm -rf "${store%/objects}"; fi
    done <"$scratch/stores"
}

in_each_repository() {
    while IFS= read -r work_tree && IFS= read -r directory; do
        (
            cd "${work_tree:-$directory}"
            export GIT_DIR="$directory"
            "$1"
        ) </dev/null
    done <"$scratch/pairs"
}

export GIT_NO_REPLACE_OBJECTS=1 GIT_GRAFT_FILE=/dev/null/none
[ -d "$1" ] || fail "there is no directory $1"
cd -P "$1"
# No commit holds what is below /dev.
scratch=$(mktemp -d /dev/shm/scrub.XXXXXX)
: >"$scratch/repositories"
survey
in_each_repository prepare
in_each_repository replace
in_each_repository drop_unused_modules
