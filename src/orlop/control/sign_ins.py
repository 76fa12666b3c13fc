"""Signing a browser in. A user's token makes a code, and the code is traded, once, for a session.

Both are tokens. Neither outlives the token that they came from, and both end when that is revoked.
"""

import math

from msgspec.structs import replace

from orlop.control.state import State
from orlop.model.errors import Forbidden
from orlop.model.records import Token

CODE_LIFE_S = 120
SESSION_LIFE_S = 12 * 3600
MOST_FOR_A_TOKEN = 20  # Any user can make them, so they must not pile up.


def begin(state: State, maker: Token, code_id: str) -> Token:
    if maker.parent:
        # Or a stolen session could be renewed for ever.
        raise Forbidden("a session of the dashboard cannot begin another", "Run `orlop ui`.")
    earlier = sorted(children(state, maker), key=lambda token: token.expires_at)
    for token in earlier[: max(0, len(earlier) + 1 - MOST_FOR_A_TOKEN)]:
        state.delete(token)
    code = Token(code_id, "sign-in", maker.name, note="dashboard", parent=maker.id)
    return _store(state, code, CODE_LIFE_S)


def finish(state: State, code: Token, session_id: str) -> Token:
    state.delete(code)
    state.record("sign-in", f"{code.name} signed in to the dashboard")
    return _store(state, replace(code, id=session_id, role="user"), SESSION_LIFE_S)


def children(state: State, parent: Token) -> list[Token]:
    return [token for token in state.tokens.values() if token.parent == parent.id]


def _store(state: State, token: Token, life_s: float) -> Token:
    expires_at = min(state.now + life_s, state.tokens[token.parent].expires_at or math.inf)
    token = replace(token, created_at=state.now, expires_at=expires_at)
    state.put(token)
    return token
