-- Reads the head of the request, and applies single charges. The twin of counters.py.
local input = ARGV[1]
local given_time, rule_count, group_count, annex_count, first_key, offset = unpack_state('<i8HHHB', input)
local time = redis.call('TIME')
local real_time = time[1] * 1000000 + time[2]
local now = given_time > 0 and given_time or real_time
-- A test's clock may stand still, so its keys get an hour more.
local expiry_shift = given_time > 0 and real_time - now + 3600000000 or 0

local rules = {}
for index = 1, rule_count do
  local tag, capacity, count, period, ceiling, grain, has_calendar
  tag, capacity, count, period, ceiling, grain, has_calendar, offset = unpack_state('<c2i8i8i8i8i8B', input, offset)
  rules[index] = {
    step = steps[tag] or sliding_log_step(), in_place = tag == 'sl', is_concurrency = tag == 'cc',
    capacity = capacity, count = count, period = period, ceiling = ceiling, grain = grain,
  }
  if has_calendar == 1 then
    rules[index].boundaries = { unpack_state('<i8i8i8i8', input, offset) }
    offset = table.remove(rules[index].boundaries)
  end
end

-- The last of the KEYS are annexes. Each belongs to a counter: its block, its mark of a take-over, or its former counter.
local blocks, marks, formers = {}, {}, {}
for index = #KEYS - annex_count + 1, #KEYS do
  local counter, rule
  counter, rule, offset = unpack_state('<HH', input, offset)
  if rule == 0 then
    blocks[KEYS[counter]] = KEYS[index]
  elseif rule == 65535 then
    marks[KEYS[counter]] = KEYS[index]
  else
    formers[KEYS[counter]] = { rules[rule], KEYS[index] }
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

local function block_end(key)
  local block = states[blocks[key]]
  return block and unpack_state('>i8', block) or 0
end

local function set_block(key, ends)
  if max(ends, now) ~= max(block_end(key), now) then keep(blocks[key], pack('>i8', ends), ends) end
end

-- Format 1 kept a block in front of the state, as "B" and its end. Such a block goes to that of `owner`.
local function read_state(rule, key, owner)
  local state = states[key] or rule.in_place and redis.call('LINDEX', key, '0')
  if state and state:byte() == 66 then
    set_block(owner, max(block_end(owner), (unpack_state('>i8', state, 2))))
    state = state:sub(10)
    keep(key, state, unpack_state('>i8', state, rule.in_place and LOG_EXPIRY or 1), rule.in_place)
    return states[key]
  end
  return state
end

local function take_over(rule, key, former_rule, former_key)
  local former = read_state(former_rule, former_key, key)
  local ends = former and unpack_state('>i8', former, former_rule.in_place and LOG_EXPIRY or 1) or 0
  local mark = states[marks[key]]
  if ends <= now or mark and unpack_state('>i8', mark) > now then return nil end
  local used = former_rule.capacity - select(2, former_rule.step(former_rule, former, now, 0, LOOK, LATEST, former_key))
  local state, expires = select(5, rule.step(rule, nil, now, used, FORCE, 0, key))
  keep(key, state, expires, rule.in_place)
  if expires > now then keep(marks[key], pack('>i8', max(ends, expires)), max(ends, expires)) end
  return states[key]
end

-- Returns whether the charge fits, and its packed verdict. The `at` of a BLOCK is its length.
local function apply(rule, key, n, mode, at)
  if n > rule.capacity and ASKS[mode] then return false, pack(VERDICT, NEVER, rule.capacity, 0, 0, 0) end
  local old = read_state(rule, key, key) or formers[key] and take_over(rule, key, unpack(formers[key]))
  if mode == LOWER then
    n = max(select(2, rule.step(rule, old, now, 0, LOOK, at, key)) - n, 0)
    mode = n > 0 and FORCE or LOOK
  elseif mode == BLOCK then
    set_block(key, max(block_end(key), now + at))
  elseif mode == UNBLOCK then
    set_block(key, 0)
  end
  local blocked_for, about_block = max(block_end(key) - now, 0), IS_ABOUT_BLOCK[mode]
  if about_block then n = 0 end
  local allowed, left, wait, reset, state, expires =
    rule.step(rule, old, now, n, (about_block or blocked_for > 0 and mode == TAKE) and LOOK or mode, at, key)
  if state then keep(key, state, expires, rule.in_place) end
  local denial = rule.is_concurrency and CONCURRENCY or LIMIT
  if about_block then
    denial, allowed, wait = BLOCKED, blocked_for == 0, blocked_for
  elseif blocked_for > 0 and not GIVES_BACK[mode] then
    denial, allowed, left, wait = BLOCKED, false, min(left, 0), max(wait, blocked_for)
    if rule.in_place then reset = now + wait end
  end
  return allowed, pack(VERDICT, allowed and ALLOWED or denial, rule.capacity, left, wait, reset)
end
