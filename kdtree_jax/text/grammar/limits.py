"""What one request's schemas, regex and tools may cost. docs/constrained-decoding.md lists them."""

MAX_CHARACTERS = 500_000  # as JSON, all together

# For one value of a schema:
MAX_BRANCHES = 4096  # alternatives, once unions and intersections are multiplied out
MAX_ALTERNATIVES = 256  # those of one type, other than constants
MAX_PROPERTIES = 2048  # over all its alternatives
MAX_KEY_PATTERNS = 16
# A multipleOf, read without its point. The lexer has a state for each remainder.
MAX_DIVISOR = 100_000
MAX_BOUNDED_DIVISOR = 4096
# For a whole schema: pairs of a union's option and an option of a union inside it.
MAX_NESTED_PAIRS = 4096

# For the worker process that writes a new grammar and tries it:
CPU_SECONDS = 2.0
WALL_SECONDS = 5.0  # with the wait for a free worker
WORKER_BYTES = 256 * 2**20
MAX_WORKERS = 12

# Each sample compiles its own copy. What the copies take beyond the first figure each may add up to
# the second. Copies cannot share: llguidance would give them one lexer, and so one set of limits.
FREE_SECONDS_A_SAMPLE = 0.05
SECONDS_FOR_SAMPLES = 0.4

# For masks. llguidance counts its lexer's work in "fuel", of which it spends some 30,000 in 1 ms.
MASK_FUEL = 1_000_000
MASK_ITEMS = 50_000  # steps of the parser
OUTPUT_FUEL = 30_000_000  # the lexer keeps what it builds, so this bounds its memory
OUTPUT_STATE_BYTES = 256 * 2**20  # for the states of its automaton
PARSER_ALTERNATIVES = 5000  # at one place in an output
