-- Decides a batch of groups. _script.py puts the other files in front of this one, packs ARGV[1] and unpacks
-- the reply. KEYS has, for each group, its receipt if it has one and then a counter for each charge.
local CHARGE, CHARGE_SIZE = '<HBBBi8i8', 21
local HAS_RECEIPT = 255

local function decide(size, from, first_key, receipt)
  if size == 1 and not receipt then
    local rule, mode, _, spills, n, at = unpack_state(CHARGE, request, from)
    if spills == 0 then return (select(2, apply(rules[rule], KEYS[first_key], n, mode, at))) end
  end
  local charges = {}
  for index = 1, size do
    local rule, mode, vote, spills, n, at = unpack_state(CHARGE, request, from + (index - 1) * CHARGE_SIZE)
    local key = KEYS[first_key + index - 1]
    charges[index] = { rule = rules[rule], key = key, mode = mode, vote = vote, spills = spills == 1, n = n, at = at }
  end
  if receipt then return decide_with_receipt(charges, receipt) end
  return (decide_group(charges))
end

local packed, errors, stamps, first_key = { pack('<i8', now) }, {}, {}, 1
for index = 1, group_count do
  local size, receipt = request:byte(offset), nil
  if size == HAS_RECEIPT then
    receipt, first_key = { key = KEYS[first_key] }, first_key + 1
    receipt.action, receipt.proof, receipt.secret, receipt.ttl, receipt.memory, offset =
      unpack_state('<Bc16c16i8i8', request, offset + 1)
    size = request:byte(offset)
  end
  local ok, answer, stamp = pcall(decide, size, offset + 1, first_key, receipt)
  if not ok then
    local message = type(answer) == 'table' and answer.err or tostring(answer)
    -- A replica has written nothing, so the whole batch can go to the primary instead.
    if message:find('READONLY', 1, true) then return redis.error_reply('READONLY this node is a replica') end
    errors[#errors + 1] = { index - 1, message }
    answer = string.rep('\0', size * VERDICT_SIZE)
  elseif stamp then
    stamps[#stamps + 1] = { index - 1, stamp }
  end
  packed[index + 1] = answer
  offset, first_key = offset + 1 + size * CHARGE_SIZE, first_key + size
end
return { table.concat(packed), errors, stamps }
