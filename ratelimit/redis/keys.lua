-- Does to whole keys what a proxy would send to the wrong shard as a plain command. KEYS[1] only picks the shard.
local verb, key = ARGV[1], KEYS[2]

if verb == 'unlink' then return redis.call('UNLINK', unpack(KEYS, 2)) end

if verb == 'mark' then
  for index = 2, #KEYS do redis.call('SET', KEYS[index], '', 'PX', 10000) end
  return 0
end

-- Writes a copy, unless the key exists. ARGV has its expiry in milliseconds, its type, and then its items.
if redis.call('MGET', key)[1] or redis.call('LLEN', key) > 0 then return 0 end
for index = 4, #ARGV do redis.call(ARGV[3] == 'list' and 'RPUSH' or 'SET', key, ARGV[index]) end
return redis.call('PEXPIREAT', key, ARGV[2])
