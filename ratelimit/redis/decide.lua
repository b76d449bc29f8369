-- Decides a batch of groups. _script.py puts the other files in front of this one, packs ARGV[1] and unpacks
-- the reply. KEYS has, for each group, its record if it has one and then a counter for each charge.
local CHARGE, CHARGE_SIZE = '<HBBBi8i8', 21
local HAS_RECORD = 255

local function decide(size, from, first_key, request)
  if size == 1 and not request then
    local rule, mode, _, count_if_denied, n, at = unpack_state(CHARGE, input, from)
    if count_if_denied == 0 then return (select(2, apply(rules[rule], KEYS[first_key], n, mode, at))) end
  end
  local charges = {}
  for index = 1, size do
    local rule, mode, vote, count_if_denied, n, at = unpack_state(CHARGE, input, from + (index - 1) * CHARGE_SIZE)
    local key = KEYS[first_key + index - 1]
    charges[index] = { rule = rules[rule], key = key, mode = mode, vote = vote, count_if_denied = count_if_denied == 1, n = n, at = at }
  end
  if request then return decide_with_record(charges, request) end
  return (decide_group(charges))
end

local packed, errors, replies, first_key = { pack('<i8', now) }, {}, {}, 1
for index = 1, group_count do
  local size, request = input:byte(offset), nil
  if size == HAS_RECORD then
    request, first_key = { key = KEYS[first_key] }, first_key + 1
    request.op, request.proof, request.secret, request.ttl, request.memory, offset =
      unpack_state('<Bc16c16i8i8', input, offset + 1)
    size = input:byte(offset)
  end
  local ok, answer, reply = pcall(decide, size, offset + 1, first_key, request)
  if not ok then
    local message = type(answer) == 'table' and answer.err or tostring(answer)
    -- A replica has written nothing, so the whole batch can go to the primary instead.
    if message:find('READONLY', 1, true) then return redis.error_reply('READONLY this node is a replica') end
    errors[#errors + 1] = { index - 1, message }
    answer = string.rep('\0', size * VERDICT_SIZE)
  elseif reply then
    replies[#replies + 1] = { index - 1, reply }
  end
  packed[index + 1] = answer
  offset, first_key = offset + 1 + size * CHARGE_SIZE, first_key + size
end
return { table.concat(packed), errors, replies }
