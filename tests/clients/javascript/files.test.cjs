const assert = require('node:assert/strict')
const { createHash, randomBytes } = require('node:crypto')
const { after, before, test } = require('node:test')
const { FileNotFoundError, Sandbox } = require('e2b')
const { stdout, until } = require('./common.cjs')

let box
before(async () => (box = await Sandbox.create()))
after(() => box.kill())

test('text is written and read, alone and several at once', async () => {
  const { name, path, type } = await box.files.write('new folder/größe & 100%.txt', 'größe\r\n')
  assert.deepEqual([name, path, type], ['größe & 100%.txt', '/home/user/new folder/größe & 100%.txt', 'file'])
  assert.equal(await box.files.read(path), 'größe\r\n')
  const files = [
    { path: '/tmp/deep/a', data: '1' },
    { path: '/tmp/empty', data: '' },
  ]
  assert.equal((await box.files.writeFiles(files)).length, 2)
  for (const { path, data } of files) assert.equal(await box.files.read(path), data)
})

test('bytes arrive whole in every encoding', async () => {
  const data = randomBytes(300_000)
  const [blob, sum] = [new Blob([data]), createHash('sha256').update(data).digest('hex')]
  await box.files.write('form', blob)
  await box.files.write('stream', blob.stream())
  await box.files.write('gzip', await blob.arrayBuffer(), { gzip: true })
  assert.equal(await stdout(box, 'sha256sum form stream gzip'), `${sum}  form\n${sum}  stream\n${sum}  gzip\n`)
  for (const format of ['bytes', 'blob', 'stream']) {
    const read = await new Response(await box.files.read('form', { format })).arrayBuffer()
    assert.ok(data.equals(Buffer.from(read)), format)
  }
})

test('entries are made, listed, described, moved and removed', async () => {
  assert.deepEqual([await box.files.makeDir('a/b'), await box.files.makeDir('a/b')], [true, false])
  await box.files.write('a/b/file', 'abc', { user: 'user' })
  assert.equal((await box.files.rename('a', 'z')).path, '/home/user/z')
  const listed = async (depth) => (await box.files.list('z', { depth })).map(({ name, type }) => `${name} ${type}`)
  assert.deepEqual([await listed(1), await listed(2)], [['b dir'], ['b dir', 'file file']])
  const { size, mode, owner, modifiedTime } = await box.files.getInfo('z/b/file')
  assert.deepEqual([size, mode, owner], [3, 0o644, 'user'])
  assert.ok(Math.abs(modifiedTime - Date.now()) < 600_000)
  assert.equal(await box.files.exists('z'), true)
  await box.files.remove('z')
  assert.equal(await box.files.exists('z'), false)
  for (const call of ['read', 'list', 'getInfo']) await assert.rejects(box.files[call]('z'), FileNotFoundError)
})

test('a folder is watched', async () => {
  const seen = new Set()
  await box.files.makeDir('watched/sub')
  const watch = await box.files.watchDir('watched', ({ name, type }) => seen.add(`${type} ${name}`), { recursive: true })
  await box.commands.run('cd watched; echo >sub/a; chmod 600 sub/a; mv sub/a b; rm b')
  await until(() => seen.has('remove b'))
  for (const type of ['create', 'write', 'chmod', 'rename']) assert.ok(seen.has(`${type} sub/a`), type)
  await watch.stop()
})
