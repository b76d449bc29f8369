-- Decides a batch of groups. _script.py puts the algorithms in front of this file, packs ARGV[1]
-- and unpacks the reply. KEYS has one counter for each charge, in order.
local REQUIRED, QUOTA = 0, 2

local request = ARGV[1]
local given_time, rule_count, group_count, offset = unpack_state('<i8HH', request)
local time = redis.call('TIME')
local real_time = time[1] * 1000000 + time[2]
local now = given_time > 0 and given_time or real_time
-- A test's clock may stand still, so its keys get an hour more.
local expiry_shift = given_time > 0 and real_time - now + 3600000000 or 0

local rules = {}
for index = 1, rule_count do
  local tag, capacity, count, period, ceiling
  tag, capacity, count, period, ceiling, offset = unpack_state('<c2i8i8i8i8', request, offset)
  rules[index] = {
    step = steps[tag], in_place = tag == 'sl',
    capacity = capacity, count = count, period = period, ceiling = ceiling,
  }
end

local states = {}
if #KEYS > 0 then
  for index, state in ipairs(redis.call('MGET', unpack(KEYS))) do states[KEYS[index]] = state end
end

-- Applies one charge, and returns whether it fits and its packed verdict.
local function apply(rule, key, n, mode, at)
  if n > rule.capacity and mode <= TAKE then
    return false, pack('<Bi8i8i8i8', 0, rule.capacity, 0, 0, 0)
  end
  local old = states[key] or rule.in_place and redis.call('LINDEX', key, '0')
  local allowed, left, wait, reset, state, expires = rule.step(rule, old, now, n, mode, at, key)
  if state and expires <= now then
    redis.call('DEL', key)
    states[key] = false
  elseif state then
    local deadline = string.format('%d', (expires + expiry_shift + 999) / 1000)
    if rule.in_place then
      redis.call('LSET', key, '0', state)
      redis.call('PEXPIREAT', key, deadline)
    else
      redis.call('SET', key, state, 'PXAT', deadline)
    end
    states[key] = state
  end
  return allowed, pack('<Bi8i8i8i8', allowed and 1 or 0, rule.capacity, left, wait, reset)
end

local CHARGE, CHARGE_SIZE = '<HBBBi8i8', 21

-- The twin of _decide_group in _memory.py. Returns the packed verdicts.
local function decide_group(size, from, first_key)
  if size == 1 then
    local rule, mode, _, spills, n, at = unpack_state(CHARGE, request, from)
    if spills == 0 then return (select(2, apply(rules[rule], KEYS[first_key], n, mode, at))) end
  end

  local charges, fits, verdicts = {}, {}, {}
  for index = 1, size do
    local rule, mode, vote, spills, n, at = unpack_state(CHARGE, request, from + (index - 1) * CHARGE_SIZE)
    local key = KEYS[first_key + index - 1]
    charges[index] = { rule = rules[rule], key = key, mode = mode, vote = vote, spills = spills == 1, n = n }
    if mode > TAKE then fits[index], verdicts[index] = apply(rules[rule], key, n, mode, at) end
  end

  local claimed, refused, quota = {}, false, nil
  for index, charge in ipairs(charges) do
    if charge.mode <= TAKE then
      claimed[charge.key] = (claimed[charge.key] or 0) + charge.n
      fits[index], verdicts[index] = apply(charge.rule, charge.key, claimed[charge.key], LOOK, LATEST)
    end
    if charge.vote == REQUIRED and not fits[index] then refused = true end
    if charge.vote == QUOTA then quota = quota or fits[index] end
  end

  local admitted = not refused and quota ~= false
  for index, charge in ipairs(charges) do
    if charge.mode == TAKE and (fits[index] and admitted or not fits[index] and charge.spills) then
      local _, verdict = apply(charge.rule, charge.key, charge.n, fits[index] and TAKE or FORCE, LATEST)
      verdicts[index] = verdicts[index]:sub(1, 1) .. verdict:sub(2)
    end
  end
  return table.concat(verdicts)
end

local packed, errors, first_key = { pack('<i8', now) }, {}, 1
for index = 1, group_count do
  local size = request:byte(offset)
  local ok, answer = pcall(decide_group, size, offset + 1, first_key)
  if not ok then
    local message = type(answer) == 'table' and answer.err or tostring(answer)
    -- A replica has written nothing, so the whole batch can go to the primary instead.
    if message:find('READONLY', 1, true) then return redis.error_reply('READONLY this node is a replica') end
    errors[#errors + 1] = { index - 1, message }
    answer = string.rep('\0', size * 33)
  end
  packed[index + 1] = answer
  offset, first_key = offset + 1 + size * CHARGE_SIZE, first_key + size
end
return { table.concat(packed), errors }
