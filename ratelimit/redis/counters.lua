-- Reads the head of the request, and applies single charges. The twin of `_step` in _stores/memory/backend.py.
local input = ARGV[1]
local given_time, rule_count, group_count, offset = unpack_state('<i8HH', input)
local time = redis.call('TIME')
local real_time = time[1] * 1000000 + time[2]
local now = given_time > 0 and given_time or real_time
-- A test's clock may stand still, so its keys get an hour more.
local expiry_shift = given_time > 0 and real_time - now + 3600000000 or 0

local rules = {}
for index = 1, rule_count do
  local tag, capacity, count, period, ceiling, has_calendar
  tag, capacity, count, period, ceiling, has_calendar, offset = unpack_state('<c2i8i8i8i8B', input, offset)
  rules[index] = {
    step = steps[tag] or sliding_log_step(), in_place = tag == 'sl', is_concurrency = tag == 'cc',
    capacity = capacity, count = count, period = period, ceiling = ceiling,
  }
  if has_calendar == 1 then
    rules[index].boundaries = { unpack_state('<i8i8i8i8', input, offset) }
    offset = table.remove(rules[index].boundaries)
  end
end

local states = {}
if #KEYS > 0 then
  for index, state in ipairs(redis.call('MGET', unpack(KEYS))) do states[KEYS[index]] = state end
end

local function keep(key, state, expires, in_place)
  if expires <= now then
    redis.call('DEL', key)
    state = false
  else
    local deadline = string.format('%d', math.floor((expires + expiry_shift + 999) / 1000))
    if in_place then
      redis.call('LSET', key, '0', state)
      redis.call('PEXPIREAT', key, deadline)
    else
      redis.call('SET', key, state, 'PXAT', deadline)
    end
  end
  states[key] = state
end

local VERDICT, VERDICT_SIZE = '<Bi8i8i8i8', 33
-- A verdict's first byte; see verdicts.py.
local LIMIT, ALLOWED, BLOCKED, NEVER, CONCURRENCY, QUEUE = 0, 1, 2, 3, 4, 5

-- A block is a prefix of the state, "B" and its end, so that the usual call reads no second key.
-- The `at` of a BLOCK is its length.
local function apply_blocked(rule, key, old, ends, n, mode, at)
  local allowed, left, wait, reset, state, expires, _
  if IS_ABOUT_BLOCK[mode] then
    local before = ends
    if mode == BLOCK then ends = max(ends, now + at) elseif mode == UNBLOCK then ends = 0 end
    local changed = max(ends, now) ~= max(before, now)
    _, left, _, reset = rule.step(rule, old, now, 0, LOOK, at, key)
    if changed and old then
      -- The usage stays as it is: this rule may not be the tier that it was counted under.
      state, expires = old, unpack_state('>i8', old, rule.in_place and LOG_EXPIRY or 1)
    elseif changed then
      state, expires = select(5, rule.step(rule, old, now, 0, FORCE, at, key))
    end
    allowed, wait = ends <= now, max(ends - now, 0)
  else
    allowed, left, wait, reset, state, expires = rule.step(rule, old, now, n, mode == TAKE and LOOK or mode, at, key)
    if not GIVES_BACK[mode] then
      allowed, left, wait = false, min(left, 0), max(wait, ends - now)
      if rule.in_place then reset = now + wait end
    end
  end
  if state and ends > now then state, expires = 'B' .. pack('>i8', ends) .. state, max(expires, ends) end
  return allowed, left, wait, reset, state, expires
end

-- Returns whether the charge fits, and its packed verdict.
local function apply(rule, key, n, mode, at)
  if n > rule.capacity and ASKS[mode] then return false, pack(VERDICT, NEVER, rule.capacity, 0, 0, 0) end
  local old, block_ends = states[key] or rule.in_place and redis.call('LINDEX', key, '0'), 0
  if old and old:byte() == 66 then block_ends, old = unpack_state('>i8', old, 2), old:sub(10) end
  if mode == LOWER then
    n = max(select(2, rule.step(rule, old, now, 0, LOOK, at, key)) - n, 0)
    mode = n > 0 and FORCE or LOOK
  end
  local denial, allowed, left, wait, reset, state, expires = rule.is_concurrency and CONCURRENCY or LIMIT
  if block_ends > now or IS_ABOUT_BLOCK[mode] then
    allowed, left, wait, reset, state, expires = apply_blocked(rule, key, old, block_ends, n, mode, at)
    if not GIVES_BACK[mode] then denial = BLOCKED end
  else
    allowed, left, wait, reset, state, expires = rule.step(rule, old, now, n, mode, at, key)
  end
  if state then keep(key, state, expires, rule.in_place) end
  return allowed, pack(VERDICT, allowed and ALLOWED or denial, rule.capacity, left, wait, reset)
end
