# shellcheck shell=bash
# Completes the verbena command from its own --help, so that the two cannot drift apart.

_verbena() {
    local verbena=$1 word=$2 previous=$3 command=${COMP_WORDS[1]} help words='' place
    COMPREPLY=()
    # What follows `--` is another program's.
    for ((place = 2; place < COMP_CWORD; place++)); do
        [[ ${COMP_WORDS[place]} == -- ]] || continue
        if ((place + 1 == COMP_CWORD)); then mapfile -t COMPREPLY < <(compgen -c -- "$word"); fi
        return
    done

    if ((COMP_CWORD == 1)); then
        words="$("$verbena" --help | sed -nE 's/^  ([a-z]+) .*/\1/p') --help --version"
    else
        help=$("$verbena" "$command" --help 2>/dev/null | grep '^  -')
        # Bash splits `--mode=auto` in three.
        if [[ $previous == = ]]; then previous=${COMP_WORDS[COMP_CWORD - 2]}; fi
        if [[ $word == -* ]]; then
            words=$(grep -oE '^  (-.,)?--[a-z-]+' <<<"$help" | grep -o -- '--.*')
        elif [[ $help =~ "$previous "([a-z]+(\|[a-z]+)+) && $previous == --* ]]; then
            words=${BASH_REMATCH[1]//|/ }
        fi
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "${word#=}")
}

complete -o default -F _verbena verbena
